"""`profile`, which connects the parts of the profiler."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from os import PathLike
from pathlib import Path

from .monitor import Monitor, StopProfiling
from .origins import tracking_origins
from .report import Report
from .summary import summarize
from .trace import Trace
from .trial import Trial
from .turns import Turns


@contextmanager
def profile(
    *, steps: int | None = None, trace: str | PathLike[str] | None = None, compare: bool = True
) -> Iterator[Report]:
    """Measure every optimizer that steps inside the block, and what `enable` would gain.

    The report is filled in when the block ends, however it ends:

        with compiled_optim.profile(steps=100) as report:
            train()
        print(report)

    Args:
        steps: Leave the block once an optimizer has taken this many steps.
        trace: A file for a Chrome trace of the five iterations after the first step.
        compare: Run the block's iterations in turns with and without the switch. Its results
            then differ by rounding, as they do under `enable`.
    """
    if steps is not None and (not isinstance(steps, int) or steps < 1):
        raise ValueError(f"steps must be a positive integer or None, not {steps!r}")
    tracer = None if trace is None else Trace(Path(trace))
    report = Report()
    with tracking_origins() as origins:
        monitor = Monitor(origins, Turns(compare), steps, tracer)
        trial = Trial(monitor)
        with trial.running() if compare else nullcontext():
            try:
                with monitor.attached(), suppress(StopProfiling):
                    yield report
            finally:
                summarize(report, monitor, trial)
                if tracer:
                    tracer.close()
