"""AdamW beside torch's where a step is not the usual one: eager, moved weights, idle tensors."""

import random
from collections.abc import Iterator
from dataclasses import replace
from unittest import mock

import torch

from compiled_optim.engine import native
from compiled_optim.engine.storage import tracker
from compiled_optim.tool.bench.shapes import Workload, drop_gradients
from compiled_optim.tool.bench.timing import Contender, measure, stepping, time_once
from perf import peers
from perf.case import Case, Row, Suite, speedup, timed_row
from perf.suites.steps import peer_contender

ACTIVE_EXPERTS = 8
DRAWN_SHARE = 0.03


def eager(case: Case) -> Iterator[Row]:
    ours = case.contender(case.rule.contender, compile=False)
    timings = case.measure(
        {"ours": ours, "torch": peer_contender(case, peers.torch_default(case.rule))}
    )
    yield speedup("torch's default step", timings, ["torch"], targets=case.on_cpu(1.0))


def reassigning(case: Case, factory: peers.Factory) -> Contender:
    """Every weight is at a new address in every step, as under SAM or weight clipping."""
    params = case.workload.parameters()
    contender = stepping(factory(params).step, params, case.workload)

    def before() -> None:
        for param in params:
            param.data = param.data.clone()
        contender.before()

    return replace(contender, before=before)


def reassigned(case: Case) -> Iterator[Row]:
    factories = {"ours": case.rule.optimizer, "torch fused": peers.torch_fused(case.rule)}
    timings = case.measure({name: reassigning(case, make) for name, make in factories.items()})
    ratio = timings["ours"].median / timings["torch fused"].median
    what = "time over that of torch's fused step"
    yield timed_row(what, ratio, "x", timings, targets=case.on_cpu(1.5), at_most=True)


def routing(case: Case, factory: peers.Factory) -> Contender:
    """All the tensors, which have one shape, have state. Each step draws a few to get gradients."""
    params = case.workload.parameters()
    step = factory(params).step
    time_once(stepping(step, params, case.workload), case.device)
    active, router = Workload(case.specs[:ACTIVE_EXPERTS], case.device), random.Random(0)
    return Contender(
        step,
        lambda: active.give_gradients(router.sample(params, ACTIVE_EXPERTS)),
        lambda: drop_gradients(params),
    )


def experts(case: Case) -> Iterator[Row]:
    factories = {"ours": case.rule.optimizer, "torch": peers.torch_default(case.rule)}
    timings = case.measure({name: routing(case, make) for name, make in factories.items()})
    against = f"torch's default step, {ACTIVE_EXPERTS} active"
    yield speedup(against, timings, ["torch"], targets=case.on_cpu(1.0))


def drawing(case: Case, factory: peers.Factory) -> Contender:
    """A new optimizer, whose every step draws other tensors. So state keeps being made, too."""
    params, router = case.workload.parameters(), random.Random(0)

    def before() -> None:
        for param in router.sample(params, round(DRAWN_SHARE * len(params))):
            param.grad = torch.randn_like(param)

    return Contender(factory(params).step, before, lambda: drop_gradients(params))


def drawn(case: Case) -> Iterator[Row]:
    factories = {"ours": case.rule.optimizer, "torch": peers.torch_default(case.rule)}
    contenders = {name: drawing(case, make) for name, make in factories.items()}
    for steps, warmup, rounds in (("steps 6 to 15", 5, 10), ("the next 200", 0, 200)):
        timings = measure(
            contenders, case.device, min_rounds=rounds, max_rounds=rounds, warmup=warmup
        )
        against = f"torch's default step, {steps}"
        yield speedup(against, timings, ["torch"], targets=case.on_cpu(1.0))


def untracked(case: Case) -> Iterator[Row]:
    """As in a machine's first run, while the tracker is still being built."""
    with mock.patch.object(tracker, "library", None), mock.patch.object(native, "poll"):
        ours = case.contender(case.rule.contender)
        fused = peer_contender(case, peers.torch_fused(case.rule))
        timings = case.measure({"ours": ours, "torch fused": fused})
    yield speedup("torch's fused step", timings, ["torch fused"], targets=case.on_cpu(1.0))


EAGER = Suite("With compile=False", eager, ("AdamW",), ("ppo", "nanogpt", "small", "resnet50"))
REASSIGNED = Suite(
    "With p.data assigned before every step",
    reassigned,
    ("AdamW",),
    ("nanogpt", "small", "resnet50"),
)
EXPERTS = Suite("Experts that are mostly idle", experts, ("AdamW",), ("256*256x256",))
DRAWN = Suite("A new random 3% of the tensors in every step", drawn, ("AdamW",), ("small",))
UNTRACKED = Suite("Before the native tracker has arrived", untracked, ("AdamW",), ("ppo",))
