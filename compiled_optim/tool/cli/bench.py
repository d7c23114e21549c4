"""`compiled-optim bench`: times our steps and their references, on shape sets or a model."""

import argparse
import math
from pathlib import Path

import torch
from rich.console import Console
from rich.text import Text
from torch import Tensor

from compiled_optim.tool.bench import report
from compiled_optim.tool.bench.compare import COMPILED_PATHS, PATHS, Bench, Comparison
from compiled_optim.tool.bench.errors import require_known
from compiled_optim.tool.bench.machine import describe_machine, find_device, machine_line
from compiled_optim.tool.bench.models import model_specs
from compiled_optim.tool.bench.rules import RULES, BenchRule, find_rule
from compiled_optim.tool.bench.shapes import SHAPE_SETS, parse_shapes, shape_set

from .arguments import add_device_option, require_writable
from .console import make_console, make_table, progress
from .errors import UsageError

DTYPES = ("float32", "bfloat16", "float16", "float64")
DEFAULT_SETS = ["small", "resnet50"]
FIGURES_WIDTH = 72  # the columns left of the bars


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--rules",
        nargs="+",
        default=["AdamW", "Lamb", "SGDLARS"],
        metavar="RULE",
        help=f"any of {', '.join(RULES)} (default: AdamW Lamb SGDLARS)",
    )
    add(
        "--sets",
        nargs="+",
        metavar="SET",
        help=f"any of {', '.join(SHAPE_SETS)} (default: {' '.join(DEFAULT_SETS)})",
    )
    add("--model", metavar="SOURCE:CALLABLE", help="a module or .py file, and what builds a model")
    add("--shapes", help="your own list of shapes, such as '12*768x768,768'")
    add(
        "--paths",
        nargs="+",
        default=PATHS,
        metavar="PATH",
        help=f"any of {', '.join(PATHS)} (default: all; captured needs CUDA; torch is the rule's "
        "reference, also from another package if that is installed)",
    )
    add_device_option(parser)
    add("--dtype", choices=DTYPES, help="of the weights (default: float32, or the model's own)")
    add("--seconds", type=float, default=2.0, help="to time each comparison for (default: 2)")
    add("--json", type=Path, metavar="FILE", help="write the results as JSON")
    add("--markdown", type=Path, metavar="FILE", help="write the results as Markdown")


def run(args: argparse.Namespace) -> int:
    if not 0 <= args.seconds < math.inf:
        raise UsageError(f"--seconds must be a finite number of at least 0, not {args.seconds}")
    for path in args.paths:
        require_known("path", path, PATHS)
    outputs = [(args.json, report.to_json), (args.markdown, report.to_markdown)]
    for file, _ in outputs:
        if file is not None:
            require_writable(file)
    bench = Bench(find_device(args.device), args.paths, args.seconds)
    rules = [find_rule(name) for name in args.rules]
    sets = _chosen_sets(args)
    cases = [(rule, name, rule.select(specs)) for rule in rules for name, specs in sets.items()]
    for case in cases:
        bench.check(*case)

    console = make_console()
    machine = describe_machine(bench.device)
    console.print(machine_line(machine), soft_wrap=True)
    comparisons = []
    for number, case in enumerate(cases, 1):
        comparisons.append(_compare(bench, *case, position=f"{number}/{len(cases)}"))
        _draw(console, comparisons[-1])
        for file, render in outputs:  # after each, so that an interrupted run keeps what it has
            if file is not None:
                file.write_text(render(machine, comparisons), encoding="utf-8")
    console.print("", *report.LEGEND, sep="\n", style="dim")
    return 0


def _chosen_sets(args: argparse.Namespace) -> dict[str, list[Tensor]]:
    names = args.sets or []
    if not names and args.model is None and args.shapes is None:
        names = DEFAULT_SETS
    sets = {name: shape_set(name) for name in names}
    if args.shapes is not None:
        sets[args.shapes] = parse_shapes(args.shapes)
    if args.model is not None:
        sets[args.model] = model_specs(args.model)
    if args.dtype is None:
        return sets
    dtype = getattr(torch, args.dtype)
    return {name: [spec.to(dtype) for spec in specs] for name, specs in sets.items()}


def _compare(
    bench: Bench, rule: BenchRule, name: str, specs: list[Tensor], position: str
) -> Comparison:
    label = f"[{position}] {rule.name} on {name}"
    with progress() as show:
        show(label)
        return bench.compare(rule, name, specs, lambda text: show(f"{label}: {text}", log=False))


def _draw(console: Console, comparison: Comparison) -> None:
    table = make_table(console, *report.HEADERS)
    table.add_column("time", no_wrap=True)
    sign = "█" if console.is_terminal and not console.options.ascii_only else "#"
    width = max(6, min(40, console.width - FIGURES_WIDTH))
    slowest = max(result.median_ms for result in comparison.results)
    for result in comparison.results:
        length = max(1, round(width * result.median_ms / slowest))
        bar = Text(sign * length, style="green" if result.path in COMPILED_PATHS else "blue")
        table.add_row(*report.cells(result, comparison), bar)
    console.print(f"\n{report.title(comparison)}", style="bold", soft_wrap=True)
    console.print(table)
