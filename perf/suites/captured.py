"""The captured step beside captured peers on CUDA, and the Python that `capture_step` adds."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from unittest import mock

import torch
from torch.nn.functional import cross_entropy

import compiled_optim as co
from compiled_optim.bench.graphs import replaying
from compiled_optim.bench.rules import RULES
from compiled_optim.bench.timing import Contender, measure, synchronize, time_once
from perf import peers
from perf.case import Case, Row, Suite, Timings, speedup, timed_row
from perf.models import resnet50
from perf.suites.extras import clip_and_step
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


def replays(case: Case) -> Iterator[Row]:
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


def clipped_replays(case: Case) -> Row:
    ours, theirs = case.workload.parameters(), case.workload.parameters()
    fused = peers.torch_fused(case.rule, capturable=True)(theirs)
    timings = case.measure(
        {
            "ours": replaying(case.rule.step(ours, max_grad_norm=1.0), ours, case.workload),
            "torch": replaying(clip_and_step(fused, theirs), theirs, case.workload),
        }
    )
    against = "clip_grad_norm_ and torch's fused step, both clipped and captured"
    return speedup(against, timings, ["torch"], targets=(1.2,))


def _host_timings(case: Case, contenders: Mapping[str, Contender]) -> Timings:
    """From an idle device until the call returns. Timing as for a CPU omits the final wait."""

    def from_idle(contender: Contender) -> Contender:
        return replace(contender, before=lambda: (contender.before(), synchronize(case.device)))

    waiting = {name: from_idle(contender) for name, contender in contenders.items()}
    return measure(waiting, torch.device("cpu"), seconds=case.seconds)


def host_time(case: Case) -> Row:
    clipped = case.rule_name == "Lamb"
    ours = case.contender(case.rule.contender, max_grad_norm=1.0 if clipped else None)
    fused = peer_contender(case, peers.torch_fused(RULES["AdamW"]))
    timings = _host_timings(case, {"ours": ours, "torch fused": fused})
    ratio = timings["ours"].median / timings["torch fused"].median
    what = f"host time of {'a clipped' if clipped else 'a'} step over that of torch's fused AdamW"
    return timed_row(what, ratio, "x", timings, targets=(1.0,), at_most=True)


class _Idle:
    """Stands in for a stream or a graph."""

    def __init__(self, device: torch.device | None = None) -> None:
        pass

    def wait_stream(self, other: "_Idle") -> None:
        pass

    def replay(self) -> None:
        pass


@contextmanager
def _without_replays(device: torch.device) -> Iterator[None]:
    """A replay does nothing, so all that is left of a call is what `capture_step` adds."""
    with ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(mock.patch.object(torch.cuda.CUDAGraph, "replay", _Idle.replay))
        else:
            fork_rng = torch.random.fork_rng
            stack.enter_context(mock.patch("torch.random.fork_rng", lambda devices: fork_rng([])))
            stack.enter_context(mock.patch("compiled_optim.capture.step._GRAPH_DEVICE", "cpu"))
            stand_ins = dict.fromkeys(
                ("CUDAGraph", "Stream", "current_stream", "default_stream"), _Idle
            )
            blocks = dict.fromkeys(("graph", "stream", "device"), lambda *_, **__: nullcontext())
            stack.enter_context(mock.patch.multiple(torch.cuda, **stand_ins, **blocks))
        yield


def capture_step_overhead(case: Case) -> Row:
    model = resnet50().to(case.device)
    images = torch.randn(2, 3, 32, 32, device=case.device)
    labels = torch.arange(2, device=case.device)
    optimizer = case.rule.optimizer(list(model.parameters()))
    step = co.capture_step(lambda x, y: cross_entropy(model(x), y), model, optimizer)
    with _without_replays(case.device):
        step(images, labels)  # this one captures
        timings = _host_timings(case, {"ours": Contender(lambda: step(images, labels))})
    what, added = "host time that capture_step adds to a replay", 1e3 * timings["ours"].median
    return timed_row(what, added, "ms", timings, targets=(0.3,), at_most=True)


def run(case: Case) -> Iterator[Row]:
    yield from replays(case)
    if case.rule_name == "AdamW":
        yield clipped_replays(case)
    if case.rule_name in ("AdamW", "Lamb") and case.set in ("resnet50", "gpt2"):
        yield host_time(case)
    if (case.rule_name, case.set) == ("AdamW", "resnet50"):
        yield capture_step_overhead(case)


# No `packages`: AdamW's cases run without timm, and the others then say what to install.
CAPTURED = Suite(
    "The step in a CUDA graph",
    run,
    rules=("AdamW", "Lamb", "SGDLARS"),
    devices=("cuda",),
)
CAPTURE_OVERHEAD = Suite(
    "The Python that capture_step adds to a replay, with stand-ins for CUDA's streams and graph",
    lambda case: [capture_step_overhead(case)],
    rules=("AdamW",),
    sets=("resnet50",),
    devices=("cpu",),
    rehearsed=False,
)
