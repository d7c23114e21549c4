import argparse
from pathlib import Path

import torch
from rich.console import Console

from compiled_optim.tool.bench.machine import find_device
from compiled_optim.tool.bench.timing import Timing, measure, time_once
from compiled_optim.tool.demo.text import (
    MOST_BYTES,
    TextError,
    python_documentation,
    read_tokens,
    tokenize,
)
from compiled_optim.tool.demo.training import PRECISION_RECIPES, RECENT_STEPS, SPEED_RECIPES, Run

from .arguments import add_device_option, at_least
from .console import make_console, make_table, progress
from .errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        nargs="?",
        type=Path,
        help=f"a text file of up to {MOST_BYTES >> 30} GiB (default: Python's documentation)",
    )
    parser.add_argument("--encoding", default="utf-8", help="the file's encoding (default: utf-8)")
    parser.add_argument("--steps", type=at_least(2), default=120, help="default: %(default)s")
    add_device_option(parser)
    parser.add_argument(
        "--precision",
        action="store_true",
        help="compare AdamW in float32 and in bfloat16 with native, default and master weights",
    )


def run(args: argparse.Namespace) -> int:
    device = find_device(args.device)
    try:
        tokens = (
            read_tokens(args.file, args.encoding) if args.file else tokenize(python_documentation())
        )
    except TextError as error:
        raise UsageError(error) from error
    recipes = PRECISION_RECIPES if args.precision else SPEED_RECIPES
    runs = {name: Run(recipe, tokens, args.steps, device) for name, recipe in recipes.items()}

    console = make_console()
    weights = sum(p.numel() for p in next(iter(runs.values())).model.parameters())
    source = args.file or "Python's documentation"
    console.print(
        f"Training a transformer of {weights:,} weights on {source} ({len(tokens):,} bytes): "
        f"{args.steps} steps under OneCycleLR on {device}."
    )
    first_steps, timings = train(runs, args.steps, device)
    peers = {name: recipe.peer for name, recipe in recipes.items() if recipe.peer}
    print_results(console, runs, first_steps, timings, peers)
    if args.precision:
        reference = runs.pop("float32").recent_loss
        for name, other in runs.items():
            console.print(f"{name} ends {other.recent_loss - reference:+.4f} from float32's loss.")
        console.print('The default rounds at random, and "native" as torch does.', style="dim")
    return 0


def train(
    runs: dict[str, Run], steps: int, device: torch.device
) -> tuple[dict[str, float], dict[str, Timing]]:
    """The runs take turns. Returns the seconds of each one's first step, and of its others."""
    contenders = {name: run.contender() for name, run in runs.items()}
    shown_name, shown = next(iter(runs.items()))
    with progress(steps) as report:

        def show_loss(_: float = 0.0) -> None:
            step = len(shown.losses)
            log = step in (1, steps) or step % max(steps // 10, 1) == 0
            report(f"step {step}/{steps}: {shown_name} loss {shown.recent_loss:.3f}", 1, log=log)

        first_steps = {}
        for name, contender in contenders.items():
            report(f"first step of {name}, with any compilation")
            first_steps[name] = time_once(contender, device)
        show_loss()
        rest = steps - 1
        timings = measure(
            contenders, device, min_rounds=rest, max_rounds=rest, warmup=0, progress=show_loss
        )
    return first_steps, timings


def print_results(
    console: Console,
    runs: dict[str, Run],
    first_steps: dict[str, float],
    timings: dict[str, Timing],
    peers: dict[str, str],
) -> None:
    table = make_table(
        console, "optimizer", "runs", "first step", "step", "first loss", "final loss", left=2
    )
    if peers:
        table.add_column("speed-up", justify="right", overflow="fold")
        table.columns[0].no_wrap, table.collapse_padding = True, console.is_terminal  # 80 columns
    for name, result in runs.items():
        speed = [timings[peers[name]].median / timings[name].median] if name in peers else []
        compiled = getattr(result.optimizers[0], "compiled", None)
        table.add_row(
            name,
            {True: "compiled", False: "eager", None: "ATen"}[compiled],
            f"{first_steps[name]:.2f} s",
            f"{timings[name].median * 1000:.3f} ms",
            f"{result.losses[0]:.4f}",
            f"{result.recent_loss:.4f}",
            *(f"{ratio:.2f}x" for ratio in speed),
        )
    console.print()
    console.print(table)
    console.print(
        f"step: median time of optimizer.step(); final loss: mean of the last {RECENT_STEPS} steps",
        style="dim",
    )
    if peers:
        pairs = "; ".join(f"{name} over {peer}" for name, peer in peers.items())
        console.print(f"speed-up: {pairs}", style="dim")
