"""Times our equivalent of a profiled optimizer on scratch tensors of the same shapes."""

from collections.abc import Callable
from itertools import islice
from typing import Any

import torch
from torch.optim import Optimizer

from compiled_optim.bench.errors import BenchError
from compiled_optim.bench.memory import require_memory
from compiled_optim.bench.shapes import Workload, byte_count
from compiled_optim.bench.timing import Contender, measure, stepping, time_once
from compiled_optim.profiler.equivalents import Equivalent, find_equivalent
from compiled_optim.profiler.record import Record
from compiled_optim.profiler.report import Comparison, OptimizerReport

# Templates and gradients, then weights and up to three moments for each of the two optimizers.
COPIES_OF_THE_WEIGHTS = 11


def add_comparison(entry: OptimizerReport, record: Record) -> None:
    equivalent = find_equivalent(record.cls)
    snapshot = record.snapshot
    if any(base.__module__.startswith("compiled_optim.") for base in record.cls.__mro__):
        entry.no_comparison = "This is already one of ours: there is nothing to change."
    elif entry.wraps:
        entry.no_comparison = f"It wraps {', '.join(entry.wraps)}; the times are its own work only."
    elif equivalent is None:
        entry.no_comparison = "There is no equivalent in compiled_optim, so no gain to offer."
    elif snapshot.sparse_gradients:
        entry.no_comparison = "No estimate: with sparse gradients the time depends on the data."
    elif len(snapshot.devices) != 1 or next(iter(snapshot.devices)).type not in ("cpu", "cuda"):
        entry.no_comparison = "No estimate: its tensors are not all on one CPU or CUDA device."
    elif not any(group.specs for group in snapshot.groups):
        entry.no_comparison = "No estimate: none of its tensors is trained."
    else:
        try:
            entry.comparison = _compare(entry, record, equivalent)
        # Ours may refuse their options, and the profile is worth having even so.
        except (BenchError, RuntimeError, TypeError, ValueError) as error:
            entry.no_comparison = f"No estimate for {equivalent.name}: {error}"


def _compare(entry: OptimizerReport, record: Record, equivalent: Equivalent) -> Comparison:
    (device,) = record.snapshot.devices
    groups = [group for group in record.snapshot.groups if group.specs]
    specs = [spec for group in groups for spec in group.specs]
    require_memory(COPIES_OF_THE_WEIGHTS * byte_count(specs), device, "the comparison")
    workload = Workload(specs, device)
    loss: Any = torch.ones((), device=device)

    def build(
        cls: Callable[..., Optimizer], options: Callable[[dict[str, Any]], dict[str, Any]]
    ) -> tuple[Optimizer, Contender]:
        params = workload.parameters()
        rest = iter(params)
        optimizer = cls(
            [{"params": list(islice(rest, len(g.specs))), **options(g.options)} for g in groups]
        )
        return optimizer, stepping(lambda: optimizer.step(lambda: loss), params, workload)

    optimizer, ours = build(equivalent.ours, equivalent.options)
    first_step = time_once(ours, device)
    contenders = {"ours": ours}
    # Only torch's uncompiled step can be rebuilt faithfully. Others keep their profiled time.
    if equivalent.torch_class and not any(sample.compilations for sample in record.samples):
        _, contenders["theirs"] = build(equivalent.torch_class, dict)
    timings = measure(contenders, device, seconds=1.0, max_rounds=50)
    theirs = timings["theirs"].median if "theirs" in timings else entry.step_seconds
    speedup = theirs / timings["ours"].median
    return Comparison(
        equivalent=equivalent.name,
        compiled=optimizer.compiled,  # type: ignore[attr-defined]
        step_seconds=timings["ours"].median,
        first_step_seconds=first_step,
        speedup=speedup,
        saved_seconds=entry.step_seconds * (1 - 1 / speedup),
        replacement=equivalent.replacement(record),
        same_numbers=equivalent.torch_class is not None,
    )
