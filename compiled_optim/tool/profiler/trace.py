"""The Chrome trace of a profile."""

from pathlib import Path

import torch

TRACED_STEPS = 5


class Trace:
    """A Chrome trace of the few iterations after the first step: a whole run's would be huge."""

    def __init__(self, path: Path) -> None:
        if not path.parent.is_dir():
            raise FileNotFoundError(f"cannot write the trace: no directory {path.parent}")
        self._path = path.absolute()
        self._profiler: torch.profiler.profile | None = None
        self._done = False

    @property
    def active(self) -> bool:
        return self._profiler is not None

    def after_step(self, steps: int) -> None:
        if steps > TRACED_STEPS:
            self.close()
        elif not self.active and not self._done:
            self._profiler = torch.profiler.profile()
            self._profiler.start()

    def close(self) -> None:
        if self._profiler is not None:
            self._profiler.stop()
            self._profiler.export_chrome_trace(str(self._path))
            self._profiler, self._done = None, True
