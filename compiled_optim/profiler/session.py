from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path

from compiled_optim.profiler.compare import add_comparisons
from compiled_optim.profiler.places import building_places
from compiled_optim.profiler.record import Record
from compiled_optim.profiler.recorder import Recorder, StopProfiling
from compiled_optim.profiler.report import Report
from compiled_optim.profiler.trace import Trace


@contextmanager
def profile(
    *, steps: int | None = None, trace: str | PathLike[str] | None = None, compare: bool = True
) -> Iterator[Report]:
    """Measure every optimizer that steps inside the block.

    The report is filled in when the block ends:

        with compiled_optim.profile(steps=20) as report:
            train()
        print(report)

    Args:
        steps: Leave the block once an optimizer has taken this many steps.
        trace: A file for a Chrome trace of the five iterations after the first step.
        compare: Unless the block raises, go on to time our equivalent of each optimizer on
            scratch tensors. Your weights, optimizer state and random streams are left alone.
    """
    report = Report()
    with recording(report, steps, trace) as records:
        yield report
    if compare:
        add_comparisons(report.optimizers, records)


@contextmanager
def recording(
    report: Report, steps: int | None, trace_path: str | PathLike[str] | None
) -> Iterator[list[Record]]:
    """Record the block's steps, and fill in `report` and the list however the block ends."""
    if steps is not None and (not isinstance(steps, int) or steps < 1):
        raise ValueError(f"steps must be a positive integer or None, not {steps!r}")
    trace = None if trace_path is None else Trace(Path(trace_path))
    with building_places() as places:
        recorder = Recorder(places, steps, trace)
        records: list[Record] = []
        try:
            with recorder.attached(), suppress(StopProfiling):
                yield records
        finally:
            records += recorder.records
            report.optimizers = [record.summarize() for record in records]
            report.stopped_early, report.seconds = recorder.stopping, recorder.seconds
            if trace:
                trace.close()
