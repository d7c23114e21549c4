"""Comparisons as text: the cells that the terminal and Markdown share, and JSON."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict

from .compare import Comparison, Result
from .machine import machine_line
from .memory import format_bytes

HEADERS = ("path", "median ms", "spread", "of floor", "peak", "compile", "earn back")
LEGEND = (
    "spread: the interquartile range, in ms.",
    "of floor: the time to move the fewest bytes that the rule must, over the median. "
    "Tensors that stay in cache can pass 100%.",
    "peak: weights, gradients, state and temporaries.",
    "compile: with the disk cache as it is, once for all sets. "
    "The first rule also pays for starting torch.compile.",
    "earn back: steps until that is regained over the fastest path that compiles nothing.",
)


def format_figure(value: float) -> str:
    """Three significant digits, and no exponent for large values."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def title(comparison: Comparison) -> str:
    return (
        f"{comparison.rule} on {comparison.set}: {comparison.tensors:,} tensors, "
        f"floor {format_bytes(comparison.floor_bytes)} "
        f"at {format_bytes(comparison.bandwidth_bytes_per_second)}/s"
    )


def cells(result: Result, comparison: Comparison) -> list[str]:
    earn_back = "-"
    if result.earn_back_steps is not None:
        earn_back = f"{result.earn_back_steps:,}"
    elif result.compile_seconds is not None:
        has_rival = any(other.compile_seconds is None for other in comparison.results)
        earn_back = "never" if has_rival else "-"
    return [
        result.path,
        format_figure(result.median_ms),
        format_figure(result.spread_ms),
        f"{result.floor_share:.0%}",
        "-" if result.peak_bytes is None else format_bytes(result.peak_bytes),
        "-" if result.compile_seconds is None else f"{result.compile_seconds:.1f} s",
        earn_back,
    ]


def escape_markdown(text: str) -> str:
    return "".join(f"\\{sign}" if sign in "\\*_|<[`" else sign for sign in text)


def markdown_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headers, ["---"] * len(headers), *rows]
    return "\n".join(f"| {' | '.join(map(escape_markdown, line))} |" for line in lines)


def to_markdown(machine: dict[str, str], comparisons: Sequence[Comparison]) -> str:
    parts = ["# Optimizer step times", machine_line(machine)]
    for comparison in comparisons:
        rows = [cells(result, comparison) for result in comparison.results]
        parts += [f"## {escape_markdown(title(comparison))}", markdown_table(HEADERS, rows)]
    parts.append("\n".join(f"- {line}" for line in LEGEND))
    return "\n\n".join(parts) + "\n"


def to_json(machine: dict[str, str], comparisons: Sequence[Comparison]) -> str:
    document = {"machine": machine, "comparisons": [asdict(item) for item in comparisons]}
    return json.dumps(document, indent=2) + "\n"
