"""Turns what was recorded into the report's figures, and the figures into a verdict."""

import math
import statistics
from collections.abc import Hashable

from compiled_optim.integrations.switch.functions import PARTS

from .findings import Findings, OptimizerReport
from .measurements import IterationStats, OptimizerStats
from .monitor import Monitor
from .trial import Trial
from .turns import SWITCHED_WARM_UP, Mode, Saving, Turns

# A smaller gain is not worth a change.
SMALLEST_SPEED_UP = 1.02
# An operation that takes less than this, forward and backward together, is mostly overhead.
SMALL_OPERATION_SECONDS = 80e-6


def summarize(findings: Findings, monitor: Monitor, trial: Trial) -> None:
    """Fill in `findings`."""
    turns = monitor.turns
    iterations = monitor.iterations
    plain_seconds = _plain_seconds(iterations, turns)
    findings.stopped_early = monitor.stopping
    findings.seconds = monitor.clock()
    findings.iterations = iterations.modes.total()
    findings.optimizers = [_entry(stats, iterations, plain_seconds) for stats in monitor.stats]
    if plain_seconds > 0:
        findings.iteration_seconds = plain_seconds / findings.iterations
        step_share = sum(entry.share or 0.0 for entry in findings.optimizers)
        findings.shares = {"step": min(step_share, 1.0)}
        for part in PARTS:
            findings.shares[part] = _share(part, iterations, plain_seconds) or 0.0
    if iterations.seconds_per_operation:
        typical = statistics.median(iterations.seconds_per_operation)
        findings.mostly_small_operations = typical < SMALL_OPERATION_SECONDS
    if turns.is_comparing:
        checks = [stats.same_step for stats in monitor.stats if stats.same_step is not None]
        findings.same_step = all(checks) if checks else None
        usual_seconds = SWITCHED_WARM_UP * (findings.iteration_seconds or 0.0)
        warm_up = iterations.warm_up_seconds - usual_seconds
        findings.startup_seconds = trial.startup_seconds + max(warm_up, 0.0)
        _compare(findings, turns, trial.rebuilding_seconds / max(findings.iterations, 1))
    else:
        for entry in findings.optimizers:
            entry.not_switched = None


def _plain_seconds(iterations: IterationStats, turns: Turns) -> float:
    """What all iterations would have taken without the switch.

    This is a total, because a median would drop occasional work such as rollouts.
    """
    seconds = iterations.seconds
    for mode in (Mode.SWITCHED, Mode.FUSED):
        if saving := turns.saving(mode):
            seconds += saving.seconds * iterations.modes[mode]
    return max(seconds, iterations.seconds / 100)


def _entry(
    stats: OptimizerStats, iterations: IterationStats, plain_seconds: float
) -> OptimizerReport:
    interval = stats.intervals.value
    cost = iterations.plain_cost(stats)
    if interval is not None and plain_seconds > 0:
        interval *= plain_seconds / iterations.seconds
    return OptimizerReport(
        name=stats.name,
        count=stats.optimizers,
        tensors=stats.tensors,
        parameter_bytes=stats.parameter_bytes,
        state_bytes=stats.state_bytes,
        steps=stats.steps.count,
        first_step_seconds=stats.first_step_seconds,
        step_seconds=stats.steps.total / stats.steps.count if cost is None else cost,
        iteration_seconds=interval,
        share=_share(stats, iterations, plain_seconds),
        recompiles=stats.recompiles,
        total_seconds=stats.steps.total,
        wraps=sorted(stats.wraps),
        location=stats.origin.location if stats.origin else None,
        line=stats.origin.line if stats.origin else None,
        not_switched=stats.not_switched,
        same_step=stats.same_step,
        rounds_at_random=stats.rounds_at_random,
        narrower_state_bytes=stats.narrower_state_bytes,
    )


def _share(part: Hashable, iterations: IterationStats, plain_seconds: float) -> float | None:
    cost = iterations.plain_cost(part)
    if cost is None or plain_seconds <= 0:
        return None
    # Calls may overlap in several threads.
    return min(cost * iterations.calls[part] / plain_seconds, 1.0)


def _compare(findings: Findings, turns: Turns, rebuilding: float) -> None:
    """Fill in the speed-ups and the verdict.

    `rebuilding` is the seconds per iteration that the switch spends on setting up new optimizers.
    """
    findings.verdict = "keep"
    plain = findings.iteration_seconds
    saving = turns.saving(Mode.SWITCHED)
    if plain is None or saving is None:
        return
    saving = Saving(saving.seconds - rebuilding, saving.margin)
    findings.speed_up = _speed_up(plain, saving.seconds)
    if math.isinf(saving.margin):
        return
    least = _speed_up(plain, saving.seconds - saving.margin)
    most = _speed_up(plain, saving.seconds + saving.margin)
    findings.speed_up_range = [least, most]
    if findings.same_step is not False and least > 1 and findings.speed_up >= SMALLEST_SPEED_UP:
        findings.verdict = "switch"

    fused = turns.saving(Mode.FUSED)
    lead = turns.saving(Mode.SWITCHED, against=Mode.FUSED)
    if fused is not None and lead is not None:
        findings.fused_speed_up = _speed_up(plain, fused.seconds)
        is_gain = fused.seconds > fused.margin and findings.fused_speed_up >= SMALLEST_SPEED_UP
        is_behind = findings.speed_up >= SMALLEST_SPEED_UP * findings.fused_speed_up
        findings.fused_does_as_well = is_gain and not (is_behind and lead.seconds > lead.margin)


def _speed_up(plain: float, saved: float) -> float:
    return plain / max(plain - saved, plain / 100)
