"""Says what the figures mean."""

import math
from typing import TYPE_CHECKING

from compiled_optim.tool.bench.memory import format_bytes

if TYPE_CHECKING:
    from .report import Report

# A speed-up that is worth a second look.
_PROMISING = 1.1


def remarks(report: "Report") -> list[str]:
    """Where the time and the memory go."""
    lines = [f"The run took {report.seconds:.2f} s with its set-up."]
    if report.iteration_seconds is not None:
        shares = ", ".join(f"{name} {share:.1%}" for name, share in report.shares.items())
        lines.append(f"An iteration takes {report.iteration_seconds * 1000:.3f} ms: {shares}.")
    if report.stopped_early:
        lines.append(
            "It was cut short. Work that comes only now and then, such as evaluation or "
            "rollouts, may be missing, and then shares and gains are too high."
        )
    reasons = {(entry.name, entry.not_switched): None for entry in report.optimizers}
    lines += [f"{name} is not switched: {reason}." for name, reason in reasons if reason]
    return lines + _memory(report)


def conclusion(report: "Report") -> list[str]:
    """The verdict, what it rests on, and what else would help."""
    lines = [] if report.verdict is None else [_verdict(report), *_evidence(report)]
    if report.fused_does_as_well:
        lines.append(
            f"torch's own fused=True would do as well: it gives {report.fused_speed_up:.2f}x."
        )
    elif report.fused_speed_up is not None:
        lines.append(f"torch's own fused=True gives {report.fused_speed_up:.2f}x.")
    if report.mostly_small_operations:
        lines.append(
            "An iteration is mostly small operations, whose cost is Python's and the launches'. "
            "compiled_optim.graphed runs a whole update as one."
        )
    return lines


def _verdict(report: "Report") -> str:
    if report.same_step is False:
        names = ", ".join(entry.name for entry in report.optimizers if entry.same_step is False)
        return f"Keep the script as it is: on its gradients, our step is not that of {names}."
    if report.speed_up_range is None:
        return (
            f"Keep the script as it is, for now: {report.iterations:,} iterations are too few to "
            "compare. Profile 50 or more."
        )
    least, most = report.speed_up_range
    speed = f"an iteration runs at {report.speed_up:.2f}x its speed ({least:.2f}x to {most:.2f}x)"
    if report.verdict == "keep" and least <= 1 and most >= _PROMISING:
        return f"Keep the script as it is, for now: switched, {speed}. A longer run would tell."
    if report.verdict == "keep":
        return f"Keep the script as it is. No gain worth a change was seen: switched, {speed}."
    how = "Call compiled_optim.enable() before the optimizer is built."
    if report.replacement:
        how = f"Run `{report.replacement}`, or begin the script with compiled_optim.enable()."
    return f"Switch: {speed}. {how}"


def _evidence(report: "Report") -> list[str]:
    if report.verdict != "switch":
        return []
    assert report.speed_up and report.iteration_seconds and report.startup_seconds is not None
    lines = []
    if report.same_step:
        lines.append("On the script's own gradients, both took the same step up to rounding.")
    if any(entry.rounds_at_random for entry in report.optimizers):
        lines.append('Ours rounds 16-bit weights at random, unless the precision is "native".')
    saved = report.iteration_seconds * (1 - 1 / report.speed_up)
    lines.append(
        f"Starting took {report.startup_seconds:.2f} s, which "
        f"{math.ceil(report.startup_seconds / saved):,} iterations earn back. In the first run on "
        "a machine, that includes building the kernels."
    )
    return lines


def _memory(report: "Report") -> list[str]:
    """Equal optimizers may have followed each other, so the figures are those of one."""
    lines = []
    for entry in report.optimizers:
        if entry.narrower_state_bytes:
            savings = " and ".join(
                f"{format_bytes(entry.state_bytes - size)} with state_bits={bits}"
                for bits, size in entry.narrower_state_bytes.items()
            )
            state = f"{format_bytes(entry.state_bytes)} of state in {entry.name}"
            lines.append(f"Of {state}, ours would save {savings}.")
    return lines + ["Narrower state changes the numbers."] * bool(lines)
