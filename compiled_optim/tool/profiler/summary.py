"""Turns what was recorded into the report's figures, and the figures into a verdict."""

import math
import statistics
from collections.abc import Hashable

from compiled_optim.integrations.switch.functions import PARTS

from .record import Iterations, Row
from .recorder import Recorder
from .report import OptimizerReport, Report
from .trial import Trial
from .turns import SWITCHED_WARM_UP, Saving, Turns, Way

# A smaller gain is not worth a change.
SMALLEST_SPEED_UP = 1.02
# With its part of the backward pass, a recorded operation this quick is mostly overhead.
SMALL_OPERATION_SECONDS = 80e-6


def summarize(report: Report, recorder: Recorder, trial: Trial) -> None:
    turns, iterations = recorder.turns, recorder.iterations
    # What the iterations would have taken without the switch. It is a total, since a median would
    # drop what comes only now and then, such as rollouts.
    plain_seconds = iterations.seconds
    for way in (Way.SWITCHED, Way.FUSED):
        if saving := turns.saving(way):
            plain_seconds += saving.seconds * iterations.ways[way]
    plain_seconds = max(plain_seconds, iterations.seconds / 100)

    report.stopped_early, report.seconds = recorder.stopping, recorder.clock()
    report.iterations = iterations.ways.total()
    report.optimizers = [_entry(row, iterations, plain_seconds) for row in recorder.rows]
    if plain_seconds > 0:
        report.iteration_seconds = plain_seconds / report.iterations
        report.shares = {"step": min(sum(entry.share or 0.0 for entry in report.optimizers), 1.0)}
        report.shares |= {part: _share(part, iterations, plain_seconds) or 0.0 for part in PARTS}
    if iterations.seconds_per_operation:
        typical = statistics.median(iterations.seconds_per_operation)
        report.mostly_small_operations = typical < SMALL_OPERATION_SECONDS
    if turns.is_comparing:
        checks = [row.same_step for row in recorder.rows if row.same_step is not None]
        report.same_step = all(checks) if checks else None
        warm_up = iterations.warm_up_seconds - SWITCHED_WARM_UP * (report.iteration_seconds or 0.0)
        report.startup_seconds = trial.startup_seconds + max(warm_up, 0.0)
        _compare(report, turns, trial.rebuilding_seconds / max(report.iterations, 1))
    else:
        for entry in report.optimizers:
            entry.not_switched = None


def _entry(row: Row, iterations: Iterations, plain_seconds: float) -> OptimizerReport:
    interval, cost = row.intervals.value, iterations.plain_cost(row)
    if interval is not None and plain_seconds > 0:
        interval *= plain_seconds / iterations.seconds
    return OptimizerReport(
        name=row.name,
        count=row.optimizers,
        tensors=row.tensors,
        parameter_bytes=row.parameter_bytes,
        state_bytes=row.state_bytes,
        steps=row.steps.count,
        first_step_seconds=row.first_step_seconds,
        step_seconds=row.steps.total / row.steps.count if cost is None else cost,
        iteration_seconds=interval,
        share=_share(row, iterations, plain_seconds),
        recompiles=row.recompiles,
        total_seconds=row.steps.total,
        wraps=sorted(row.wraps),
        location=row.place.location if row.place else None,
        line=row.place.line if row.place else None,
        not_switched=row.not_switched,
        same_step=row.same_step,
        rounds_at_random=row.rounds_at_random,
        narrower_state_bytes=row.narrower_state_bytes,
    )


def _share(part: Hashable, iterations: Iterations, plain_seconds: float) -> float | None:
    cost = iterations.plain_cost(part)
    if cost is None or plain_seconds <= 0:
        return None
    # Calls may overlap in several threads.
    return min(cost * iterations.calls[part] / plain_seconds, 1.0)


def _compare(report: Report, turns: Turns, rebuilding: float) -> None:
    """`rebuilding` is what new optimizers cost the switch, for each iteration."""
    report.verdict, plain, saving = "keep", report.iteration_seconds, turns.saving(Way.SWITCHED)
    if plain is None or saving is None:
        return
    saving = Saving(saving.seconds - rebuilding, saving.margin)
    report.speed_up = _speed_up(plain, saving.seconds)
    if math.isinf(saving.margin):
        return
    least, most = (_speed_up(plain, saving.seconds + sign * saving.margin) for sign in (-1, 1))
    report.speed_up_range = [least, most]
    if report.same_step is not False and least > 1 and report.speed_up >= SMALLEST_SPEED_UP:
        report.verdict = "switch"

    fused, lead = turns.saving(Way.FUSED), turns.saving(Way.SWITCHED, against=Way.FUSED)
    if fused is not None and lead is not None:
        report.fused_speed_up = _speed_up(plain, fused.seconds)
        is_gain = fused.seconds > fused.margin and report.fused_speed_up >= SMALLEST_SPEED_UP
        is_behind = report.speed_up >= SMALLEST_SPEED_UP * report.fused_speed_up
        report.fused_does_as_well = is_gain and not (is_behind and lead.seconds > lead.margin)


def _speed_up(plain: float, saved: float) -> float:
    return plain / max(plain - saved, plain / 100)
