"""The project's one timing loop."""

import gc
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from compiled_optim.kernels.build_queue import build_queue

from .shapes import Workload, drop_gradients

Action = Callable[[], object]


def _nothing() -> None:
    return None


@dataclass(frozen=True)
class Contender:
    """One side of a comparison. `run` is timed, and `before` and `after` are not."""

    run: Action
    before: Action = _nothing
    after: Action = _nothing
    # For CUDA work that is one launch, such as a graph replay: count the device's time only.
    device_time: bool = False
    # Where some work is done only every so many runs, a sample is their mean.
    period: int = 1


@dataclass(frozen=True)
class Timing:
    """Seconds that each run took."""

    samples: tuple[float, ...]

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """The interquartile range."""
        if len(self.samples) < 2:
            return 0.0
        lower, _, upper = statistics.quantiles(self.samples, n=4, method="inclusive")
        return upper - lower


def stepping(step: Action, params: Sequence[Tensor], workload: Workload) -> Contender:
    """A contender that calls `step` on fresh gradients, and holds none between its turns."""
    return Contender(step, lambda: workload.give_gradients(params), lambda: drop_gradients(params))


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def time_once(contender: Contender, device: torch.device) -> float:
    """Seconds for one run, from an idle device until the device is idle again."""
    return statistics.fmean(_time_run(contender, device) for _ in range(contender.period))


def _time_run(contender: Contender, device: torch.device) -> float:
    contender.before()
    synchronize(device)
    if contender.device_time:
        elapsed = _device_seconds(contender.run, device)
    else:
        start = time.perf_counter()
        contender.run()
        synchronize(device)
        elapsed = time.perf_counter() - start
    contender.after()
    return elapsed


def _device_seconds(run: Action, device: torch.device) -> float:
    with torch.cuda.device(device):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # The device reads ballast while the host queues the events and the launch, so it never
        # waits for the host between them. The reads also leave its cache cold and clean.
        ballast = torch.empty(1 << 26, device=device)
        for _ in range(8):
            ballast.sum()
        start.record()
        run()
        end.record()
        end.synchronize()
    return start.elapsed_time(end) / 1000


def measure(
    contenders: Mapping[str, Contender],
    device: torch.device,
    *,
    seconds: float = 2.0,
    min_rounds: int = 5,
    max_rounds: int = 200,
    warmup: int = 2,
    progress: Callable[[float], object] = lambda fraction: None,
) -> dict[str, Timing]:
    """Time the contenders in turns, so that a change in the machine's speed hits all alike.

    Each round runs every contender once and starts one place further along. After `warmup` rounds
    that don't count, rounds go on for `seconds`, within `min_rounds` and `max_rounds`.
    """
    for _ in range(warmup):
        build_queue.wait()  # a build would take a core from whoever is timed
        for contender in contenders.values():
            time_once(contender, device)

    names = list(contenders)
    samples: dict[str, list[float]] = {name: [] for name in names}
    was_collecting = gc.isenabled()
    gc.disable()  # a collection would be charged to whoever happened to be running
    try:
        start = time.perf_counter()
        for done in range(1, max_rounds + 1):
            first = (done - 1) % len(names)
            for name in names[first:] + names[:first]:
                samples[name].append(time_once(contenders[name], device))
            time_used = (time.perf_counter() - start) / seconds if seconds > 0 else 1.0
            # It ends after `max_rounds`, or once both `min_rounds` and `seconds` are reached.
            fraction = max(done / max_rounds, min(done / min_rounds, time_used, 1.0))
            progress(fraction)
            if fraction >= 1:
                break
    finally:
        if was_collecting:
            gc.enable()
    return {name: Timing(tuple(times)) for name, times in samples.items()}
