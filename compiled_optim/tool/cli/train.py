"""`compiled-optim train`: trains a small transformer with our optimizers and their peers."""

import argparse
from pathlib import Path

import torch
from rich.console import Console

from compiled_optim.tool.bench.machine import find_device
from compiled_optim.tool.bench.timing import Timing, measure, time_once
from compiled_optim.tool.demo.recipes import PRECISION_RECIPES, SPEED_RECIPES, muon_dtype
from compiled_optim.tool.demo.text import (
    MAX_BYTES,
    TextError,
    python_documentation,
    read_tokens,
    tokenize,
)
from compiled_optim.tool.demo.training import RECENT_STEPS, TrainingRun

from .arguments import add_device_option, at_least
from .console import make_console, make_table, progress
from .errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        nargs="?",
        type=Path,
        help=f"a text file of up to {MAX_BYTES >> 30} GiB (default: Python's documentation)",
    )
    parser.add_argument("--encoding", default="utf-8", help="the file's encoding (default: utf-8)")
    parser.add_argument("--steps", type=at_least(2), default=100, help="default: %(default)s")
    add_device_option(parser)
    parser.add_argument(
        "--precision",
        action="store_true",
        help="compare AdamW in float32 and in bfloat16 with native, default and master weights",
    )


def run(args: argparse.Namespace) -> int:
    device = find_device(args.device)
    tokens = _load_tokens(args.file, args.encoding)
    recipes = PRECISION_RECIPES if args.precision else SPEED_RECIPES
    runs = {}
    for name, recipe in recipes.items():
        runs[name] = TrainingRun(recipe, tokens, args.steps, device)

    console = make_console()
    model = next(iter(runs.values())).model
    weights = sum(param.numel() for param in model.parameters())
    source = args.file or "Python's documentation"
    console.print(
        f"Training a transformer of {weights:,} weights on {source} ({len(tokens):,} bytes): "
        f"{args.steps} steps under OneCycleLR on {device}."
    )
    first_steps, timings = train(runs, args.steps, device)
    peers = {name: recipe.peer for name, recipe in recipes.items() if recipe.peer}
    print_results(console, runs, first_steps, timings, peers)
    if args.precision:
        _print_distances_from_float32(console, runs)
    else:
        dtype = str(muon_dtype(device)).removeprefix("torch.")
        console.print(
            f"arithmetic: float32 weights and state; both Muons orthogonalize in {dtype}",
            style="dim",
        )
    return 0


def _load_tokens(file: Path | None, encoding: str) -> torch.Tensor:
    if file is None:
        return tokenize(python_documentation())
    try:
        return read_tokens(file, encoding)
    except TextError as error:
        raise UsageError(error) from error


def train(
    runs: dict[str, TrainingRun], steps: int, device: torch.device
) -> tuple[dict[str, float], dict[str, Timing]]:
    """Train the runs in turns. Return the seconds of each one's first step, and of its others."""
    contenders = {name: run.contender() for name, run in runs.items()}
    shown_name, shown = next(iter(runs.items()))
    with progress(steps) as show:

        def show_loss(_: float = 0.0) -> None:
            step = len(shown.losses)
            log = step in (1, steps) or step % max(steps // 10, 1) == 0
            show(f"step {step}/{steps}: {shown_name} loss {shown.recent_loss:.3f}", 1, log=log)

        first_steps = {}
        for name, contender in contenders.items():
            show(f"first step of {name}, with any compilation")
            first_steps[name] = time_once(contender, device)
        show_loss()
        rest = steps - 1
        timings = measure(
            contenders, device, min_rounds=rest, max_rounds=rest, warmup=0, progress=show_loss
        )
    return first_steps, timings


def print_results(
    console: Console,
    runs: dict[str, TrainingRun],
    first_steps: dict[str, float],
    timings: dict[str, Timing],
    peers: dict[str, str],
) -> None:
    table = make_table(
        console, "optimizer", "runs", "first step", "step", "first loss", "final loss", left=2
    )
    if peers:
        table.add_column("speed-up", justify="right", overflow="fold")
        # These two make the table fit in 80 columns.
        table.columns[0].no_wrap = True
        table.collapse_padding = console.is_terminal
    for name, result in runs.items():
        # Only our optimizers have this attribute.
        compiled = getattr(result.optimizers[0], "compiled", None)
        cells = [
            name,
            {True: "compiled", False: "eager", None: "ATen"}[compiled],
            f"{first_steps[name]:.2f} s",
            f"{timings[name].median * 1000:.3f} ms",
            f"{result.losses[0]:.4f}",
            f"{result.recent_loss:.4f}",
        ]
        if name in peers:
            cells.append(f"{timings[peers[name]].median / timings[name].median:.2f}x")
        table.add_row(*cells)
    console.print()
    console.print(table)
    console.print(
        f"step: median time of optimizer.step(); final loss: mean of the last {RECENT_STEPS} steps",
        style="dim",
    )
    if peers:
        pairs = "; ".join(f"{name} over {peer}" for name, peer in peers.items())
        console.print(f"speed-up: {pairs}", style="dim")


def _print_distances_from_float32(console: Console, runs: dict[str, TrainingRun]) -> None:
    reference = runs["float32"].recent_loss
    for name, other in runs.items():
        if name != "float32":
            console.print(f"{name} ends {other.recent_loss - reference:+.4f} from float32's loss.")
    console.print('The default rounds at random, and "native" as torch does.', style="dim")
