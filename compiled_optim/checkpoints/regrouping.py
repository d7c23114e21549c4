"""Gives an optimizer the groups of a checkpoint that holds the same tensors in other groups."""

import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from compiled_optim.engine.groups import Group

# What DDP, FSDP, torch.compile and activation checkpointing put into names.
_WRAPPERS = re.compile(r"\b(module|_orig_mod|_(checkpoint|fsdp)_wrapped_module)\.")
# The options that describe a group's members, and so must not pass to other tensors.
MATRIX_KEYS = ("matrix_view", "split_sizes", "num_heads")
_PER_TENSOR = {"use_muon", *MATRIX_KEYS}


@contextmanager
def grouped_as_saved(
    groups: list[Group], checkpoint: Mapping[str, Any], defaults: Group
) -> Iterator[None]:
    """Arrange `groups` by the saved names for a load, and put them back if that fails.

    A tensor's state is of use only to the rule that wrote it, so a run goes on as it began.
    """
    saved = checkpoint.get("param_groups")
    if not (isinstance(saved, Sequence) and all(isinstance(group, Mapping) for group in saved)):
        saved = ()  # the load says what is wrong
    live = {
        name: (param, group)
        for group in groups
        for name, param in zip(_names(group), group["params"], strict=False)
    }
    is_same_model = sorted(live) == sorted(name for group in saved for name in _names(group))
    if not is_same_model or len(live) != sum(len(group["params"]) for group in groups):
        yield
        return
    before = [(group, dict(group)) for group in groups]
    changed = [
        name
        for group in saved
        for name in _names(group)
        if _treatment(group, live[name][0]) != _treatment(live[name][1], live[name][0])
    ]
    if _layout(groups) != _layout(saved):
        groups[:] = [*groups, *(dict(defaults) for _ in saved)][: len(saved)]
        for group, theirs in zip(groups, saved, strict=True):
            for key in group.keys() & _PER_TENSOR - theirs.keys():
                del group[key]
            group["params"] = [live[name][0] for name in _names(theirs)]
            group["param_names"] = list(theirs["param_names"])
    try:
        yield
    except BaseException:
        groups[:] = [group for group, _ in before]
        for group, contents in before:
            group.clear()
            group.update(contents)
        raise
    if changed:
        warnings.warn(
            f"the checkpoint steps {changed[0]!r} and {len(changed) - 1} more otherwise than "
            "create() now would: the run goes on with the checkpoint's groups",
            stacklevel=1,
        )


def _names(group: Group) -> list[str]:
    return [_WRAPPERS.sub("", name) for name in group.get("param_names", ())]


def _treatment(group: Group, param: Any) -> Any:
    view = group.get("matrix_view")
    return group.get("use_muon", True), view if param.dim() == 3 or view == "transposed" else None


def _layout(groups: Sequence[Group]) -> list[Any]:
    return [(_names(group), group.keys() & _PER_TENSOR) for group in groups]
