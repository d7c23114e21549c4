"""Times our equivalent of a profiled optimizer, and torch's other forms of it."""

import contextlib
import gc
import statistics
from dataclasses import replace
from typing import Any

from compiled_optim.bench.errors import BenchError
from compiled_optim.bench.timing import Contender, measure
from compiled_optim.profiler import changes, startup
from compiled_optim.profiler.equivalents import IMPLEMENTATION_OPTIONS, OURS_ALREADY, is_ours, spell
from compiled_optim.profiler.narrowing import narrower_state_bytes
from compiled_optim.profiler.record import Record
from compiled_optim.profiler.report import Comparison, OptimizerReport, TorchForm
from compiled_optim.profiler.scratch import Blueprint, Scratch

# Ours or another form of torch's may refuse their options, and the profile is worth having even so.
REFUSALS = (AssertionError, BenchError, RuntimeError, TypeError, ValueError)


def add_comparison(entry: OptimizerReport, record: Record) -> None:
    equivalent = record.equivalent
    if entry.wraps and not is_ours(record.cls):
        entry.no_comparison = f"It wraps {', '.join(entry.wraps)}; the times are its own work only."
        return
    if isinstance(equivalent, str):
        entry.no_comparison = equivalent
        return
    blueprint = Blueprint(record.snapshot, equivalent)
    with contextlib.suppress(*REFUSALS):  # the comparison gives the reason
        _require_one_device(record)
        entry.narrower_state_bytes = narrower_state_bytes(blueprint)
    if equivalent.is_same:
        entry.no_comparison = OURS_ALREADY
        return
    try:
        _require_one_device(record)
        entry.comparison = _compare(entry, record, Scratch(blueprint))
    except REFUSALS as error:
        entry.no_comparison = f"No estimate for {equivalent.name}: {error}"
        return
    if entry.comparison.compiled and entry.recommendation == "ours":
        gc.collect()  # the new process needs the scratch tensors' memory
        seconds = startup.seconds_in_a_new_process(blueprint)
        entry.comparison = replace(entry.comparison, startup_seconds=seconds)


def _require_one_device(record: Record) -> None:
    snapshot = record.snapshot
    if len(snapshot.devices) != 1 or next(iter(snapshot.devices)).type not in ("cpu", "cuda"):
        raise BenchError("its tensors are not all on one CPU or CUDA device.")
    if not snapshot.specs:
        raise BenchError("none of its tensors is trained.")


def _compare(entry: OptimizerReport, record: Record, scratch: Scratch) -> Comparison:
    equivalent = scratch.blueprint.equivalent
    optimizer, first_step_seconds, built_kernels = startup.start(scratch)
    ours = scratch.contender(optimizer)
    # Only torch's uncompiled step can be rebuilt faithfully. Others keep their profiled time.
    if equivalent.torch_class and not any(sample.compilations for sample in record.samples):
        our_seconds, speedup = _race(scratch, ours, {})
    else:
        our_seconds = _medians({"ours": ours}, scratch)["ours"]
        speedup = statistics.median(sample.seconds for sample in record.steady()) / our_seconds

    # Steps that overlap in several threads take their time only once.
    spent = entry.step_seconds
    if entry.share is not None and entry.iteration_seconds is not None:
        spent = entry.share * entry.iteration_seconds
    options = next(group.options for group in record.snapshot.groups if group.specs)
    forms = []
    for keywords in equivalent.other_forms(options, scratch.device):
        with contextlib.suppress(*REFUSALS):  # not every form takes every device and dtype
            own = speedup / _race(scratch, ours, keywords)[1]
            change = changes.to_form(record, equivalent, keywords)
            forms.append(TorchForm(spell(keywords), own, spent * (1 - 1 / own), change))

    change = changes.to_ours(record, equivalent)
    defaults = record.snapshot.defaults
    lost = defaults.keys() - equivalent.options(defaults).keys() - IMPLEMENTATION_OPTIONS
    return Comparison(
        equivalent=equivalent.name,
        compiled=optimizer.compiled,
        step_seconds=our_seconds,
        first_step_seconds=first_step_seconds,
        built_kernels=built_kernels,
        speedup=speedup,
        saved_seconds=spent * (1 - 1 / speedup),
        change=change,
        replacement="\n".join(change.edits[-1].new).strip() if change.edits else change.instruction,
        same_numbers=equivalent.torch_class is not None,
        missing_options=[] if equivalent.torch_class else sorted(lost),
        fastest_torch=max(forms, key=lambda form: form.speedup, default=None),
    )


def _race(scratch: Scratch, ours: Contender, form: dict[str, Any]) -> tuple[float, float]:
    """Our seconds, and our speed-up over one form of torch's: all at once need more memory."""
    theirs = scratch.contender(scratch.blueprint.torchs(scratch.workload.parameters(), **form))
    seconds = _medians({"ours": ours, "theirs": theirs}, scratch)
    return seconds["ours"], seconds["theirs"] / seconds["ours"]


def _medians(contenders: dict[str, Contender], scratch: Scratch) -> dict[str, float]:
    timings = measure(contenders, scratch.device, seconds=1.0, max_rounds=50)
    return {name: timing.median for name, timing in timings.items()}
