"""Says in sentences what the figures of a profile mean."""

import math

from compiled_optim.tool.bench.memory import format_bytes

from .findings import Findings

# If the interval reaches this speed-up, a longer run is worth trying.
_PROMISING = 1.1


def remarks(findings: Findings) -> list[str]:
    """Where the time and the memory go."""
    lines = [f"The run took {findings.seconds:.2f} s with its set-up."]
    if findings.iteration_seconds is not None:
        shares = ", ".join(f"{name} {share:.1%}" for name, share in findings.shares.items())
        lines.append(f"An iteration takes {findings.iteration_seconds * 1000:.3f} ms: {shares}.")
    if findings.stopped_early:
        lines.append(
            "It was cut short. Work that comes only now and then, such as evaluation or "
            "rollouts, may be missing, and then shares and gains are too high."
        )
    reasons = dict.fromkeys((entry.name, entry.not_switched) for entry in findings.optimizers)
    lines += [f"{name} is not switched: {reason}." for name, reason in reasons if reason]
    return lines + _memory(findings)


def conclusion(findings: Findings) -> list[str]:
    """The verdict, what it rests on, and what else would help."""
    lines = []
    if findings.verdict is not None:
        lines += [_verdict(findings), *_evidence(findings)]
    if findings.fused_does_as_well:
        lines.append(
            f"torch's own fused=True would do as well: it gives {findings.fused_speed_up:.2f}x."
        )
    elif findings.fused_speed_up is not None:
        lines.append(f"torch's own fused=True gives {findings.fused_speed_up:.2f}x.")
    if findings.mostly_small_operations:
        lines.append(
            "An iteration is mostly small operations, whose cost is Python's and the launches'. "
            "compiled_optim.graphed runs a whole update as one."
        )
    return lines


def _verdict(findings: Findings) -> str:
    if findings.same_step is False:
        names = ", ".join(entry.name for entry in findings.optimizers if entry.same_step is False)
        return f"Keep the script as it is: on its gradients, our step is not that of {names}."
    if findings.speed_up_range is None:
        return (
            f"Keep the script as it is, for now: {findings.iterations:,} iterations are too few "
            "to compare. Profile 50 or more."
        )
    least, most = findings.speed_up_range
    interval = f"{least:.2f}x to {most:.2f}x"
    speed = f"an iteration runs at {findings.speed_up:.2f}x its speed ({interval})"
    if findings.verdict == "keep" and least <= 1 and most >= _PROMISING:
        return f"Keep the script as it is, for now: switched, {speed}. A longer run would tell."
    if findings.verdict == "keep":
        return f"Keep the script as it is. No gain worth a change was seen: switched, {speed}."
    how = "TimedCall compiled_optim.enable() before the optimizer is built."
    if findings.replacement:
        how = f"Run `{findings.replacement}`, or begin the script with compiled_optim.enable()."
    return f"Switch: {speed}. {how}"


def _evidence(findings: Findings) -> list[str]:
    if findings.verdict != "switch":
        return []
    assert findings.speed_up and findings.iteration_seconds and findings.startup_seconds is not None
    lines = []
    if findings.same_step:
        lines.append("On the script's own gradients, both took the same step up to rounding.")
    if any(entry.rounds_at_random for entry in findings.optimizers):
        lines.append('Ours rounds 16-bit weights at random, unless the precision is "native".')
    saved = findings.iteration_seconds * (1 - 1 / findings.speed_up)
    lines.append(
        f"Starting took {findings.startup_seconds:.2f} s, which "
        f"{math.ceil(findings.startup_seconds / saved):,} iterations earn back. In the first run "
        "on a machine, that includes building the kernels."
    )
    return lines


def _memory(findings: Findings) -> list[str]:
    """The savings are for one optimizer of a row, since they may not all be alive at once."""
    lines = []
    for entry in findings.optimizers:
        if entry.narrower_state_bytes:
            savings = " and ".join(
                f"{format_bytes(entry.state_bytes - size)} with state_bits={bits}"
                for bits, size in entry.narrower_state_bytes.items()
            )
            state = f"{format_bytes(entry.state_bytes)} of state in {entry.name}"
            lines.append(f"Of {state}, ours would save {savings}.")
    if lines:
        lines.append("Narrower state changes the numbers.")
    return lines
