"""The matrix optimizers beside their peers, and the scratch memory of Muon's iteration."""

from collections.abc import Iterator
from dataclasses import replace
from unittest import mock

import torch

from compiled_optim.rules import newton_schulz
from compiled_optim.tool.bench.memory import format_bytes, peak_bytes, reset_peak
from compiled_optim.tool.bench.references import references
from compiled_optim.tool.bench.shapes import Workload, byte_count
from compiled_optim.tool.bench.timing import time_once
from perf import peers
from perf.case import Case, Row, Suite, speedup
from perf.isolated import in_process
from perf.suites.steps import peer_contender

TARGETS = {"500*32x32": 15, "nanogpt-hidden": 1.5}
PEER_TARGETS = {
    "SOAP": {"500*32x32": 5, "nanogpt-hidden": 1.1},
    "NorMuon": {"500*32x32": 30, "nanogpt-hidden": 2},
}
# On a GPU, for the matrices of gpt2's blocks.
GPT2, GPU_TARGETS = "12*2304x768,12*768x768,12*3072x768,12*768x3072", {"Muon": 2, "SOAP": 3}
DEPTHS = (1, 4)


def speed(case: Case) -> Iterator[Row]:
    timings = case.longer(3).measure(
        {
            "ours": case.contender(case.rule.contender),
            "ours in bf16": case.contender(case.rule.contender, ns_dtype=torch.bfloat16),
            "torch": peer_contender(case, references(case.rule, case.device)["torch"]),
        }
    )
    targets = case.on_cpu(TARGETS[case.set]) if case.set in TARGETS else _on_gpu(case)
    yield speedup("torch's Muon", timings, ["torch"], targets=targets, charted=bool(targets))
    yield speedup("torch's Muon, both iterating in bf16", timings, ["torch"], "ours in bf16")


def _on_gpu(case: Case) -> tuple[float, ...]:
    has_target = case.device.type == "cuda" and case.set == GPT2 and case.rule_name in GPU_TARGETS
    return (GPU_TARGETS[case.rule_name],) if has_target else ()


def beside_peers(case: Case) -> Iterator[Row]:
    """SOAP is timed over whole periods, so that the renewal of its bases counts."""
    rivals = references(case.rule, case.device)
    if case.rule_name == "SOAP" and case.device.type == "cpu":
        rivals["heavyball"] = peers.heavyball_soap(case.rule)
    contenders = {name: peer_contender(case, factory) for name, factory in rivals.items()}
    timings = case.measure({"ours": case.contender(case.rule.contender), **contenders})
    target = PEER_TARGETS[case.rule_name].get(case.set)
    targets = case.on_cpu(target) if target else _on_gpu(case)
    yield speedup("the fastest peer", timings, rivals, targets=targets)


def gram_form(case: Case) -> Iterator[Row]:
    ours, other = (case.contender(case.rule.contender, ns_dtype=torch.float32) for _ in range(2))

    def plainly() -> None:
        with mock.patch.object(newton_schulz, "on_gram_matrix", newton_schulz.on_matrix):
            other.run()

    timings = case.measure({"ours": ours, "plain": replace(other, run=plainly)})
    yield speedup("the plain iteration, in float32", timings, ["plain"], targets=case.on_cpu(1.3))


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


MUON = Suite("Muon", speed, ("Muon",), tuple(TARGETS), (GPT2,))
MATRIX_PEERS = Suite(
    "SOAP and NorMuon",
    beside_peers,
    tuple(PEER_TARGETS),
    tuple(TARGETS),
    (GPT2,),
    packages=("pytorch_optimizer", "heavyball"),
)
GRAM = Suite("Muon on the Gram matrix", gram_form, ("Muon",), ("2*768x3072",), rehearsed=False)
MUON_MEMORY = Suite("Muon's scratch memory", memory, ("Muon",), ("16*512x2048",), rehearsed=False)
