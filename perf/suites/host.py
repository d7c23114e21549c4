"""What a step on a GPU costs the host. For a small model, that is all that it costs."""

from collections.abc import Iterator
from itertools import count
from unittest import mock

import torch

from compiled_optim.engine import native
from compiled_optim.engine.storage import tracker
from compiled_optim.tool.bench.shapes import drop_gradients
from compiled_optim.tool.bench.timing import Contender, measure, synchronize
from perf import peers
from perf.case import Case, Row, Suite, speedup

SIX_TENSORS = "64x8,64,64x64,64,4x64,4"
TARGETS = {SIX_TENSORS: 1.5, "gpt2": 5.0}
# Without its library, the tracker takes a few steps to learn which gradients to expect.
WARMUP = 10


def scheduled(case: Case, factory: peers.Factory) -> Contender:
    """Every step has a new lr, and gradients that lie elsewhere than the last step's."""
    params, steps = case.workload.parameters(), count(1)
    optimizer = factory(params)
    gradients = []
    for _ in range(2):
        case.workload.give_gradients(params)
        gradients.append([param.grad for param in params])

    def before() -> None:
        step = next(steps)
        optimizer.param_groups[0]["lr"] = 1e-3 / step**0.5
        for param, gradient in zip(params, gradients[step % 2], strict=True):
            param.grad = gradient.detach()
        synchronize(case.device)

    return Contender(optimizer.step, before, lambda: drop_gradients(params))


def _beside_torch(case: Case, against: str, target: float) -> Row:
    factories = {"ours": case.rule.optimizer, "torch fused": peers.torch_fused(case.rule)}
    contenders = {name: scheduled(case, factory) for name, factory in factories.items()}
    # Timing as for a CPU ends when the call returns, with no wait for the device.
    host = torch.device("cpu")
    timings = measure(contenders, host, seconds=case.seconds, warmup=WARMUP, max_rounds=1000)
    return speedup(against, timings, ["torch fused"], targets=(target,))


def host_time(case: Case) -> Iterator[Row]:
    yield _beside_torch(case, "torch's fused step, on the host", TARGETS[case.set])
    if case.set == "gpt2":
        with mock.patch.object(tracker, "library", None), mock.patch.object(native, "poll"):
            yield _beside_torch(case, "torch's fused step, on a host with no C++ compiler", 1.0)


HOST = Suite(
    "The host's time for a step with a new lr and new gradient addresses",
    host_time,
    rules=("AdamW",),
    sets=tuple(TARGETS),
    devices=("cuda",),
    rehearsed=False,
)
