"""Times our equivalent of a profiled optimizer, and torch's other forms of it."""

import contextlib
import gc
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from compiled_optim.bench.errors import BenchError
from compiled_optim.bench.timing import Contender, measure
from compiled_optim.profiler import startup
from compiled_optim.profiler.equivalents import OURS_ALREADY, Equivalent, spell
from compiled_optim.profiler.namesakes import difference
from compiled_optim.profiler.narrowing import narrower_state_bytes
from compiled_optim.profiler.record import Record
from compiled_optim.profiler.scratch import Blueprint, Scratch

# Ours or another form of torch's may refuse their options, and the profile is worth having even so.
REFUSALS = (AssertionError, BenchError, RuntimeError, TypeError, ValueError)


@dataclass
class Measurement:
    """What holds for all optimizers of one `kind_of`."""

    blueprint: Blueprint
    # Why there are no times.
    refusal: str | None = None
    narrower_state_bytes: dict[int, int] = field(default_factory=dict)
    compiled: bool = False
    built_kernels: bool = False
    first_step_seconds: float = 0.0
    step_seconds: float = 0.0
    # Ours over the profiled form. None where that cannot be rebuilt, and keeps its profiled time.
    speedup: float | None = None
    # Ours over each of torch's other forms, by its keywords.
    over_forms: dict[str, float] = field(default_factory=dict)

    @cached_property
    def next_start_seconds(self) -> float:
        gc.collect()
        return startup.start(Scratch(self.blueprint))[1]

    @cached_property
    def startup_seconds(self) -> float | None:
        gc.collect()  # the new process needs the scratch tensors' memory
        return startup.seconds_in_a_new_process(self.blueprint)


def kind_of(record: Record) -> object:
    """Equal for optimizers that do the same work, as the trials of a sweep over rates do."""
    snapshot, sparse = record.snapshot, record.snapshot.sparse_gradients
    groups = [
        (_form(group.options), *((s.shape, s.stride(), s.dtype) for s in group.specs))
        for group in snapshot.groups
    ]
    rows = [(place, g.to_sparse_coo().coalesce().values().numel()) for place, g in sparse.items()]
    own = _form(record.origin.attributes) if record.origin else None
    surroundings = (frozenset(snapshot.devices), record.is_compiled, snapshot.state_bytes)
    return record.cls, record.equivalent, own, *surroundings, *groups, *rows


def _form(value: Any) -> object:
    """What of an option may change a step's work: of a real number, only whether it is 0."""
    if isinstance(value, dict):
        return tuple((key, _form(item)) for key, item in value.items())
    if isinstance(value, tuple | list):
        return tuple(map(_form, value))
    if isinstance(value, float):
        return float, value == 0
    return value if isinstance(value, int | str | None) else type(value)


def take_measurement(record: Record, equivalent: Equivalent) -> Measurement:
    found = Measurement(Blueprint(record.snapshot, equivalent))
    try:
        _require_one_device(record)
        if record.origin and (reason := difference(record.origin, equivalent)):
            found.refusal = reason
            return found
        with contextlib.suppress(*REFUSALS):  # the times are worth having without it
            found.narrower_state_bytes = narrower_state_bytes(found.blueprint)
        if not equivalent.is_same:
            _time(found, record, Scratch(found.blueprint))
    except REFUSALS as error:
        found.refusal = f"No estimate for {equivalent.name}: {error}"
    if equivalent.is_same:
        found.refusal = OURS_ALREADY
    return found


def _require_one_device(record: Record) -> None:
    snapshot = record.snapshot
    if len(snapshot.devices) != 1 or next(iter(snapshot.devices)).type not in ("cpu", "cuda"):
        raise BenchError("its tensors are not all on one CPU or CUDA device.")
    if not snapshot.specs:
        raise BenchError("none of its tensors is trained.")


def _time(found: Measurement, record: Record, scratch: Scratch) -> None:
    equivalent = scratch.blueprint.equivalent
    optimizer, found.first_step_seconds, found.built_kernels = startup.start(scratch)
    ours = scratch.contender(optimizer)
    # Only torch's uncompiled step can be rebuilt faithfully.
    if equivalent.torch_class and not record.is_compiled:
        found.step_seconds, found.speedup = _race(scratch, ours, {})
    else:
        found.step_seconds = _medians({"ours": ours}, scratch)["ours"]
    options = next(group.options for group in record.snapshot.groups if group.specs)
    for keywords in equivalent.other_forms(options, scratch.device):
        with contextlib.suppress(*REFUSALS):  # not every form takes every device and dtype
            found.over_forms[spell(keywords)] = _race(scratch, ours, keywords)[1]
    found.compiled = optimizer.compiled


def _race(scratch: Scratch, ours: Contender, form: dict[str, Any]) -> tuple[float, float]:
    """Our seconds, and our speed-up over one form of torch's: all at once need more memory."""
    theirs = scratch.contender(scratch.blueprint.torchs(scratch.workload.parameters(), **form))
    seconds = _medians({"ours": ours, "theirs": theirs}, scratch)
    return seconds["ours"], seconds["theirs"] / seconds["ours"]


def _medians(contenders: dict[str, Contender], scratch: Scratch) -> dict[str, float]:
    timings = measure(contenders, scratch.device, seconds=1.0, max_rounds=50)
    return {name: timing.median for name, timing in timings.items()}
