"""An unedited script's lines under `compiled-optim run`, beside the same lines without it."""

from collections.abc import Iterator
from contextlib import nullcontext

import torch

import compiled_optim as co
from compiled_optim.integrations.switch import paused
from compiled_optim.tool.bench.timing import Contender
from perf.case import Case, Row, Suite, speedup, timed_row

TARGETS = {"ppo": 2.5, "nanogpt": 2.0, "small": 5.0, "gpt2": 1.0}
STEPS_OF_A_TASK = 5


class Unswitched:
    """Pauses the switch around a contender's turn, outside the time that counts."""

    def __init__(self, contender: Contender) -> None:
        self._contender = contender

    def before(self) -> None:
        self._pause = paused()
        self._pause.__enter__()
        self._contender.before()

    def after(self) -> None:
        self._contender.after()
        self._pause.__exit__(None, None, None)

    def contender(self) -> Contender:
        return Contender(self._contender.run, self.before, self.after)


def updating(case: Case, is_switched: bool, is_scaled: bool) -> Contender:
    params = case.workload.parameters()
    with nullcontext() if is_switched else paused():
        optimizer = torch.optim.AdamW(params, fused=True)
    scaler = torch.amp.GradScaler(case.device.type, enabled=is_scaled)
    scaler.scale(torch.ones((), device=case.device))

    def update() -> None:
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    def scaled_update() -> None:
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    run = scaled_update if is_scaled else update
    contender = Contender(run, lambda: case.workload.give_gradients(params))
    return contender if is_switched else Unswitched(contender).contender()


def whole_update(case: Case) -> Iterator[Row]:
    for is_scaled in (False, True):
        with co.enable():
            ways = {"ours": True, "torch fused": False}
            timings = case.measure({n: updating(case, way, is_scaled) for n, way in ways.items()})
        against = "the same lines with torch's fused step" + ", with GradScaler" * is_scaled
        targets = () if is_scaled else case.on_cpu(TARGETS[case.set])
        yield speedup(against, timings, ["torch fused"], targets=targets)


def tasks(case: Case) -> Iterator[Row]:
    """A sample is 200 tasks in an `enable` of their own, as in a new run."""
    layers = [torch.nn.Linear(32, 32, device=case.device) for _ in range(3)]
    model, batch = torch.nn.Sequential(*layers), torch.randn(8, 32, device=case.device)

    def train() -> None:
        for _ in range(200):
            optimizer = torch.optim.Adam(model.parameters())
            for _ in range(STEPS_OF_A_TASK):
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                optimizer.step()

    def switched() -> None:
        with co.enable():
            train()

    timings = case.measure({"ours": Contender(switched), "torch": Contender(train)})
    ratio = timings["ours"].median / timings["torch"].median
    what = "time over that without the switch"
    yield timed_row(what, ratio, "x", timings, targets=case.on_cpu(1.1), at_most=True)


WHOLE_UPDATE = Suite(
    "An unedited clip_grad_norm_, step and zero_grad under `run`",
    whole_update,
    ("AdamW",),
    tuple(TARGETS),
)
SHORT_LIVED = Suite(
    f"A new optimizer every {STEPS_OF_A_TASK} steps under `run`",
    tasks,
    ("Adam",),
    ("3*32x32,3*32",),
)
