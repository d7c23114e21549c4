"""The finished runs: a JSON file that several processes may add to, and the tables made from it."""

import fcntl
import json
import os
from pathlib import Path
from statistics import fmean
from typing import Any

from compiled_optim.tool.bench.memory import format_bytes
from compiled_optim.tool.bench.report import markdown_table
from perf.convergence.tasks import BITS, OPTIONS, SEEDS, TASKS, Run

TOLERANCE = 0.01
HEADERS = ("optimizer", "steps", "bits", "seeds", "loss before", "loss", "from float32")
HEADERS += ("worst seed", "within 1%", "state", "bytes a weight")
Results = dict[Run, dict[str, Any]]


def load(folder: Path) -> Results:
    """The runs that were made with today's settings."""
    file = folder / "convergence.json"
    return {
        Run(*(entry[field] for field in Run._fields)): entry
        for entry in (json.loads(file.read_text()) if file.exists() else [])
        if entry["settings"] == TASKS[entry["task"]].settings(entry["optimizer"])
    }


def save(folder: Path, run: Run, result: dict[str, Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    entry = run._asdict() | {"settings": TASKS[run.task].settings(run.optimizer)} | result
    lock = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        results = load(folder) | {run: entry}
        draft = folder / "convergence.json.part"
        draft.write_text(json.dumps([results[key] for key in sorted(results)], indent=1) + "\n")
        draft.replace(folder / "convergence.json")
        render(folder)
    finally:
        os.close(lock)


def _cells(results: Results, task: str, optimizer: str, bits: int) -> list[str] | None:
    """Over the seeds that have both this run and float32's."""
    runs = [Run(task, optimizer, seed, bits) for seed in SEEDS]
    pairs = [(results.get(run), results.get(run._replace(bits=32))) for run in runs]
    if not (pairs := [pair for pair in pairs if all(pair)]):
        return None
    loss, reference = (fmean(entry["loss"] for entry in side) for side in zip(*pairs, strict=True))
    changes = [own["loss"] / full["loss"] - 1 for own, full in pairs]
    met = all(abs(change) <= TOLERANCE for change in changes)
    compared = [f"{loss / reference - 1:+.2%}", f"{max(changes, key=abs):+.2%}"]
    first = pairs[0][0]
    return [
        optimizer,
        f"{first['settings']['steps']:,}",
        str(bits),
        str(len(pairs)),
        f"{fmean(full['first_loss'] for _, full in pairs):.4f}",
        f"{loss:.4f}",
        *(["", "", ""] if bits == 32 else [*compared, "yes" if met else "no"]),
        format_bytes(first["state_bytes"]),
        f"{first['state_bytes'] / first['weights']:.2f}",
    ]


def render(folder: Path) -> str:
    results = load(folder)
    parts = [
        "# Training with 16-bit and 8-bit state",
        "Written by `python -m perf.convergence`. Losses are on held-out text, as means over the "
        "seeds. The runs of one seed share their first weights, batches and dropout.",
    ]
    for name, task in TASKS.items():
        rows = [_cells(results, name, optimizer, bits) for optimizer in OPTIONS for bits in BITS]
        if any(rows):
            sizes = f"Batches of {task.batch} × {task.length} tokens, each read once; "
            sizes += f"{task.held_out * task.length:,} tokens held out."
            parts += [f"## {task.title}", sizes, markdown_table(HEADERS, filter(None, rows))]
    page = "\n\n".join(parts) + "\n"
    (folder / "convergence.md").write_text(page, encoding="utf-8")
    return page
