"""Muon beside torch's, and the scratch memory of its iteration."""

from collections.abc import Iterator

import torch

from compiled_optim.bench.memory import format_bytes, peak_bytes, reset_peak
from compiled_optim.bench.references import references
from compiled_optim.bench.shapes import Workload, byte_count
from compiled_optim.bench.timing import time_once
from perf.case import Case, Row, Suite, speedup
from perf.isolated import in_process
from perf.suites.steps import peer_contender

TARGETS = {"500*32x32": 15, "nanogpt-hidden": 1.5}
DEPTHS = (1, 4)


def speed(case: Case) -> Iterator[Row]:
    timings = case.longer(3).measure(
        {
            "ours": case.contender(case.rule.contender),
            "ours in bf16": case.contender(case.rule.contender, ns_dtype=torch.bfloat16),
            "torch": peer_contender(case, references(case.rule, case.device)["torch"]),
        }
    )
    targets = case.on_cpu(TARGETS[case.set]) if case.set in TARGETS else ()
    yield speedup("torch's Muon", timings, ["torch"], targets=targets, charted=bool(targets))
    yield speedup("torch's Muon, both iterating in bf16", timings, ["torch"], "ours in bf16")


def _scratch(case: Case, workload: Workload) -> int:
    baseline = reset_peak(case.device) - workload.recycled_bytes
    # From the second iteration on, every further one needs the same memory.
    contender = case.rule.contender(workload.parameters(), workload, ns_steps=2)
    for _ in range(2):
        time_once(contender, case.device)
    return peak_bytes(case.device) - baseline - 3 * byte_count(workload.specs)


def scratch_by_depth(case: Case) -> list[int]:
    # One matrix goes first, so that loaded code and the BLAS's own buffers are not counted.
    _scratch(case, Workload(case.specs[:1], case.device))
    return [_scratch(case, Workload(case.specs * depth, case.device)) for depth in DEPTHS]


def memory(case: Case) -> Iterator[Row]:
    shallow, deep = in_process(scratch_by_depth, case)
    few, many = (depth * len(case.specs) for depth in DEPTHS)
    detail = f"{format_bytes(shallow)} for {few} matrices; {format_bytes(deep)} for {many}"
    # No growth, with a tenth to spare for the allocator.
    measure = f"scratch memory at {many // few} times the depth"
    yield Row(measure, deep / shallow, "x", (1.1,), True, detail)


MUON = Suite("Muon", speed, ("Muon",), tuple(TARGETS))
MUON_MEMORY = Suite("Muon's scratch memory", memory, ("Muon",), ("16*512x2048",), rehearsed=False)
