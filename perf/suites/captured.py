"""On CUDA: the captured step beside captured peers, and both without a graph."""

import warnings
from collections.abc import Iterator

import torch

from compiled_optim.bench.graphs import replaying
from compiled_optim.bench.timing import Contender, time_once
from perf import peers
from perf.case import Case, Row, Suite, speedup
from perf.suites.steps import peer_contender, peer_factories


def _waits_for_device(contender: Contender, device: torch.device) -> bool:
    """Asked before capturing, since a failed capture can leave CUDA unusable."""
    time_once(contender, device)
    contender.before()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            contender.run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    contender.after()
    return any("called a synchronizing" in str(warning.message) for warning in caught)


def run(case: Case) -> Iterator[Row]:
    is_adamw, workload = case.rule_name == "AdamW", case.workload
    factories = peer_factories(case)
    plain = {name: peer_contender(case, make) for name, make in factories.items()}
    if is_adamw:
        factories = {"torch fused": peers.torch_fused(case.rule, capturable=True)}
    captured = {}
    for name, make in factories.items():
        if is_adamw or not _waits_for_device(plain[name], case.device):
            params = workload.parameters()
            captured[f"{name} captured"] = replaying(make(params).step, params, workload)

    params = workload.parameters()
    ours = {
        "ours captured": replaying(case.rule.step(params), params, workload),
        "ours": case.contender(case.rule.contender),
    }
    timings, floor_rows = case.measure_with_floor(ours | captured | plain, 80, "ours captured")
    peer = "torch's fused step" if is_adamw else "timm"
    yield speedup(
        f"{peer}, both captured" if captured else f"{peer}, which cannot be captured",
        timings,
        captured or plain,
        "ours captured",
        targets=(1.0 if is_adamw else 3.0,),
        charted=True,
    )
    yield speedup(f"{peer}, neither captured", timings, plain)
    yield from floor_rows


CAPTURED = Suite(
    "The step in a CUDA graph",
    run,
    rules=("AdamW", "Lamb", "SGDLARS"),
    devices=("cuda",),
    packages=("timm",),
)
