from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from os import PathLike
from pathlib import Path

from .places import building_places
from .recorder import Recorder, StopProfiling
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
    with building_places() as places:
        recorder = Recorder(places, Turns(compare), steps, tracer)
        trial = Trial(recorder)
        with trial.running() if compare else nullcontext():
            try:
                with recorder.attached(), suppress(StopProfiling):
                    yield report
            finally:
                summarize(report, recorder, trial)
                if tracer:
                    tracer.close()
