"""Sets each profiled optimizer beside our equivalent, and says how to switch."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace

from compiled_optim.profiler.equivalents import IMPLEMENTATION_OPTIONS, Equivalent, is_ours, spell
from compiled_optim.profiler.measurement import Measurement, kind_of, take_measurement
from compiled_optim.profiler.record import Record
from compiled_optim.profiler.report import Change, Comparison, OptimizerReport, TorchForm
from compiled_optim.switch import paused


@paused()  # or, under `enable`, ours would be timed against ours
def add_comparisons(
    entries: Sequence[OptimizerReport],
    records: Sequence[Record],
    command: str | None = None,
    announce: Callable[[str], object] = lambda name: None,
) -> None:
    """`command` runs the profiled script switched. `announce` hears of each measurement."""
    measured: dict[object, tuple[int, Measurement]] = {}
    for index, (entry, record) in enumerate(zip(entries, records, strict=True)):
        if entry.wraps and not is_ours(record.cls):
            wrapped = ", ".join(entry.wraps)
            entry.no_comparison = f"It wraps {wrapped}; the times are its own work only."
            continue
        if isinstance(record.equivalent, str):
            entry.no_comparison = record.equivalent
            continue
        if (kind := kind_of(record)) not in measured:
            announce(entry.name)
            measured[kind] = index, take_measurement(record, record.equivalent)
        first, found = measured[kind]
        entry.same_as = None if first == index else first
        entry.narrower_state_bytes, entry.no_comparison = found.narrower_state_bytes, found.refusal
        if found.refusal is None:
            entry.comparison = _comparison(entry, record, found, command)
            if entry.recommendation == "ours":
                entry.comparison = replace(
                    entry.comparison,
                    startup_seconds=found.startup_seconds if found.compiled else None,
                    next_start_seconds=None if first == index else found.next_start_seconds,
                )


def _comparison(
    entry: OptimizerReport, record: Record, found: Measurement, command: str | None
) -> Comparison:
    equivalent, defaults = found.blueprint.equivalent, record.snapshot.defaults
    profiled = statistics.median(sample.seconds for sample in record.steady())
    speedup = profiled / found.step_seconds if found.speedup is None else found.speedup
    # Steps that overlap in several threads take their time only once.
    spent = entry.step_seconds
    if entry.share is not None and entry.iteration_seconds is not None:
        spent = entry.share * entry.iteration_seconds
    forms = [
        TorchForm(
            keywords, speedup / over, spent * (1 - over / speedup), _to_form(record, keywords)
        )
        for keywords, over in found.over_forms.items()
    ]
    change, replacement = _to_ours(record, equivalent, command)
    lost = defaults.keys() - equivalent.options(defaults).keys() - IMPLEMENTATION_OPTIONS
    return Comparison(
        equivalent=equivalent.name,
        compiled=found.compiled,
        step_seconds=found.step_seconds,
        first_step_seconds=found.first_step_seconds,
        built_kernels=found.built_kernels,
        speedup=speedup,
        saved_seconds=spent * (1 - 1 / speedup),
        change=change,
        replacement=replacement,
        same_numbers=all(spec.element_size() > 2 for spec in record.snapshot.specs),
        missing_options=[] if equivalent.torch_class else sorted(lost),
        fastest_torch=max(forms, key=lambda form: form.speedup, default=None),
    )


def _to_ours(record: Record, equivalent: Equivalent, command: str | None) -> tuple[Change, str]:
    """The instruction, and the command or code in it."""
    if record.cls is equivalent.torch_class and not record.is_compiled:
        line = "compiled_optim.enable()"
        if command:
            return Change(f"Run `{command}`, or begin the script with {line}."), command
        return Change(f"Call {line} before it is built."), line
    # `enable` would leave these as they are.
    if equivalent.torch_class:
        code = "compiled_optim.convert(optimizer)"
        words = f"Call {code} before a framework wraps it"
        words += ", and leave its step out of torch.compile" * record.is_compiled
    else:
        options = spell(equivalent.options(record.snapshot.defaults))
        code = f"{equivalent.name}({', '.join(filter(None, ['params', options]))})"
        words = f"Build {code} in its place"
    return Change(f"{words}.{_where(record)}"), code


def _to_form(record: Record, keywords: str) -> Change:
    # A group's own would prevail.
    in_groups = any(
        group.options.get(key) != record.snapshot.defaults.get(key)
        for group in record.snapshot.groups
        for key in ("fused", "foreach")
    )
    return Change(f"Build {'its groups' if in_groups else 'it'} with {keywords}.{_where(record)}")


def _where(record: Record) -> str:
    return f" It comes from {record.place.location}." if record.place else ""
