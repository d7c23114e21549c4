"""What a user has to change to switch: edits to their source, or else an instruction in words."""

import re
from collections.abc import Mapping
from typing import Any

from compiled_optim.profiler import edits
from compiled_optim.profiler.equivalents import Equivalent, spell
from compiled_optim.profiler.record import Record
from compiled_optim.profiler.report import Change, Edit
from compiled_optim.profiler.sites import Site


def to_ours(record: Record, equivalent: Equivalent) -> Change:
    site, found = _editable(record), []
    if equivalent.torch_class:
        if site:
            is_torchs = record.cls is equivalent.torch_class
            found = edits.converted(site, equivalent.name if is_torchs else None)
        words = "Pass it to compiled_optim.convert, before a framework wraps it"
    else:
        options = equivalent.options(record.snapshot.defaults)
        # A framework may call `train` and `eval`, and the script whatever it names.
        used = {"train", "eval", *re.findall(r"\.(\w+)", record.site.source if record.site else "")}
        extra = [n for n in dir(record.cls) if n in used and not hasattr(equivalent.ours, n)]
        if site and not extra:
            found = edits.with_class(site, record.cls, equivalent, options)
        words = f"Build {equivalent.name} in its place"
        words += f", with {spell(options)}" if options else ""
        words += f"; ours has no {', '.join(extra)}" if extra else ""
    return _change(record, found, words)


def to_form(record: Record, equivalent: Equivalent, keywords: Mapping[str, Any]) -> Change:
    site, snapshot = _editable(record), record.snapshot
    # A subclass need not pass keywords on, and a group's own would prevail.
    in_groups = any(
        group.options.get(key) != snapshot.defaults.get(key)
        for group in snapshot.groups
        for key in ("fused", "foreach")
    )
    can_edit = record.cls is equivalent.torch_class and not in_groups
    found = edits.with_keywords(site, keywords) if site and can_edit else []
    return _change(
        record, found, f"Have {'its groups' if in_groups else 'it'} built with {spell(keywords)}"
    )


def _editable(record: Record) -> Site | None:
    return record.site if record.site and record.site.classes == {record.cls} else None


def _change(record: Record, found: list[Edit], words: str) -> Change:
    site = record.site
    if site is None:
        return Change(f"{words}.")
    if found:
        return Change(f"Change {site.path}:", site.path, found)
    by = f" by {site.builder}, called" if site.builder else ""
    return Change(f"{words}. It is built{by} at {site.location}.")
