"""The steps and seconds that each optimizer needs to reach the held-out loss that AdamW reaches."""

import json
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.optim.lr_scheduler import LambdaLR

import compiled_optim as co
from compiled_optim.tool.bench.report import markdown_table
from compiled_optim.tool.demo.recipes import MUON_OPTIONS
from perf.convergence.tasks import TASKS, Task, evaluate, loss_on, split

# With Muon's updates scaled to the size of AdamW's, one list of rates suits all.
RUNNERS: dict[str, tuple[str, dict[str, Any]]] = {
    "AdamW": ("AdamW", {"weight_decay": 0.01, "betas": (0.9, 0.95)}),
    "Muon": ("Muon", MUON_OPTIONS),
    "NorMuon, Polar Express": ("NorMuon", MUON_OPTIONS | {"ns_coefficients": "polar_express"}),
    "SOAP": ("SOAP", {"weight_decay": 0.01}),
    "Kron": ("Kron", {"weight_decay": 0.01}),
}
# The likeliest come first, since a run ends once it cannot beat an earlier one.
RATES = (4e-3, 8e-3, 2e-3, 1.6e-2, 1e-3)
STEPS, WARMUP, EVALUATE_EVERY, HELD_OUT = 400, 20, 20, 64
HEADERS = ("optimizer", "best lr", "steps", "seconds", "of them in the optimizer", "loss")


class Point(NamedTuple):
    lr: float
    steps: int
    seconds: float
    optimizer_seconds: float
    loss: float


def run(task: Task, runner: str, lr: float, steps: int, target: float) -> list[Point]:
    """The evaluations of one run, until it reaches `target`. Seconds are the processor's."""
    (name, options), (training, held_out) = RUNNERS[runner], split(task)
    torch.manual_seed(0)
    model = task.model()
    optimizer = co.create(name, model, lr=lr, **options)
    optimizer.prepare()
    scheduler = LambdaLR(optimizer, lambda step: min((step + 1) / WARMUP, 1))
    curve, seconds, stepping = [], 0.0, 0.0
    for step, batch in enumerate(training[: steps * task.batch].split(task.batch), 1):
        start = time.process_time()
        loss_on(model.train(), batch).backward()
        middle = time.process_time()
        optimizer.step()
        stepping += time.process_time() - middle
        scheduler.step()
        optimizer.zero_grad()
        seconds += time.process_time() - start
        if step % EVALUATE_EVERY == 0:
            curve.append(Point(lr, step, seconds, stepping, evaluate(model, held_out[:HELD_OUT])))
            if curve[-1].loss <= target:
                break
    return curve


def race(task: Task, steps: int) -> dict[str, Point]:
    """Each optimizer's earliest evaluation at AdamW's lowest loss, or else its own lowest."""
    best: dict[str, Point] = {}
    target = -torch.inf
    for runner in RUNNERS:
        for lr in RATES:
            leader = best.get(runner)
            limit = leader.steps if leader and leader.loss <= target else steps
            points = run(task, runner, lr, limit, target) + ([leader] if leader else [])
            best[runner] = min(points, key=lambda p: (max(p.loss, target), p.steps, p.loss))
        print(f"{runner}: {best[runner]}", flush=True)
        target = best["AdamW"].loss
    return best


def render(task: Task, best: dict[str, Point], steps: int) -> str:
    target = best["AdamW"].loss
    rows = [
        [
            runner,
            f"{point.lr:g}",
            f"{point.steps:,}" if point.loss <= target else "not reached",
            f"{point.seconds:.1f}",
            f"{point.optimizer_seconds:.1f}",
            f"{point.loss:.3f}",
        ]
        for runner, point in best.items()
    ]
    parts = [
        "# Steps and seconds to the same loss",
        f"Written by `python -m perf.convergence --race`. {task.title}, in batches of "
        f"{task.batch} × {task.length} tokens, with one seed and one thread. The goal is "
        f"{target:.3f}, the lowest loss that AdamW reaches in {steps:,} steps on "
        f"{HELD_OUT * task.length:,} held-out tokens, which are evaluated every {EVALUATE_EVERY} "
        f"steps. Each optimizer gets the best of the rates {', '.join(map(str, sorted(RATES)))}, "
        f"constant after {WARMUP} steps of warm-up. Seconds leave out evaluation and compiling.",
        markdown_table(HEADERS, rows),
    ]
    return "\n\n".join(parts) + "\n"


def main(folder: Path) -> str:
    task, threads = TASKS["scratch"], torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        best = race(task, STEPS)
    finally:
        torch.set_num_threads(threads)
    folder.mkdir(parents=True, exist_ok=True)
    points = {runner: point._asdict() for runner, point in best.items()}
    (folder / "race.json").write_text(json.dumps(points, indent=1) + "\n")
    (folder / "race.md").write_text(page := render(task, best, STEPS), encoding="utf-8")
    return page
