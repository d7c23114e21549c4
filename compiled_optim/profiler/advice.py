"""Decides what to recommend, and says it."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from compiled_optim.bench.memory import format_bytes

if TYPE_CHECKING:
    from compiled_optim.profiler.report import Comparison, OptimizerReport

Recommendation = Literal["ours", "torch", "keep"]

# A smaller speed-up may be noise, and a smaller part of the training time is not worth a change.
SMALLEST_SPEEDUP = 1.1
SMALLEST_GAIN = 0.01


def recommend(entry: "OptimizerReport") -> Recommendation | None:
    """Ours has to beat the best that torch offers, so a tie goes to torch."""
    ours = entry.comparison
    if ours is None:
        return None

    def is_worthwhile(speedup: float, saved_seconds: float) -> bool:
        least = SMALLEST_GAIN * (entry.iteration_seconds or 0)
        return speedup >= SMALLEST_SPEEDUP and saved_seconds > least

    form = ours.fastest_torch
    beats_torch = form is None or is_worthwhile(
        ours.speedup / form.speedup, ours.saved_seconds - form.saved_seconds
    )
    if beats_torch and is_worthwhile(ours.speedup, ours.saved_seconds):
        return "ours"
    return "torch" if form and is_worthwhile(form.speedup, form.saved_seconds) else "keep"


def advise(entry: "OptimizerReport", others: Sequence["OptimizerReport"] = ()) -> list[str]:
    """`others` are equal optimizers that get the same advice."""
    if entry.comparison:
        lines = _speed(entry, entry.comparison, others)
    else:
        lines = [entry.no_comparison] if entry.no_comparison else []
    if entry.narrower_state_bytes:
        savings = " and ".join(
            f"{format_bytes(entry.state_bytes - size)} with state_bits={bits}"
            for bits, size in entry.narrower_state_bytes.items()
        )
        lines.append(
            f"Memory: of {format_bytes(entry.state_bytes)} of state, ours would save {savings}. "
            "Narrower state changes the numbers."
        )
    return lines


def _speed(
    entry: "OptimizerReport", ours: "Comparison", others: Sequence["OptimizerReport"]
) -> list[str]:
    form, mode = ours.fastest_torch, "compiled" if ours.compiled else "eager"
    our_gain = _gain(entry, ours.speedup, ours.saved_seconds)
    measured = [f"  {ours.equivalent} ({mode}): {our_gain}"]
    if form:
        gain = _gain(entry, form.speedup, form.saved_seconds)
        measured.append(f"  torch's with {form.keywords}: {gain}")
    choice = recommend(entry)
    if choice == "keep":
        return ["No gain worth a change: keep it. On the same shapes:", *measured]
    if choice == "torch" and form:
        head = f"Use torch's own {form.keywords}: ours would add little or nothing."
        return [f"{head} On the same shapes:", *measured, form.change.instruction]
    payback, steps = _payback(entry, ours, others), sum(e.steps for e in (entry, *others))
    when = f" for runs of over {payback:,} steps (this one took {steps:,})"
    head = f"Switch to {ours.equivalent}{when if payback > steps else ''}."
    lines = [f"{head} On the same shapes:", *measured, *_startup(ours, payback)]
    lines.append(ours.change.instruction)
    if not ours.same_numbers:
        lines.append('Ours rounds 16-bit weights at random, unless precision is "native".')
    if ours.missing_options:
        lines.append(f"These options are not carried over: {', '.join(ours.missing_options)}.")
    return lines


def _gain(entry: "OptimizerReport", speedup: float, saved_seconds: float) -> str:
    speed = f"{speedup:.2f}x its speed"
    if saved_seconds <= 0:
        return speed
    gain = f"{speed}, saving {saved_seconds * 1000:.3f} ms a step"
    if entry.iteration_seconds:
        gain += f", {saved_seconds / entry.iteration_seconds:.1%} of the training time"
    return gain


def _payback(
    entry: "OptimizerReport", ours: "Comparison", others: Sequence["OptimizerReport"]
) -> int:
    """The steps after which ours has made up for its start, and for those of the others."""
    extra = (ours.startup_seconds or ours.first_step_seconds) - entry.first_step_seconds
    for other in others:
        if other.comparison and other.comparison.next_start_seconds:
            extra += other.comparison.next_start_seconds - other.first_step_seconds
    return max(0, math.ceil(extra / ours.saved_seconds))


def _startup(ours: "Comparison", payback: int) -> list[str]:
    earned = f"earned back in {payback:,} steps" if payback else "no more than now"
    here = f"{ours.first_step_seconds:.2f} s"
    if ours.startup_seconds is None:
        return [f"Start-up: {here} in this process, {earned}. A new process may take longer."]
    took = f", which took {here} here" if ours.built_kernels else ""
    return [
        f"Start-up: {ours.startup_seconds:.2f} s in each run, {earned}.",
        f"The first run on a machine also builds the kernels{took}.",
    ]
