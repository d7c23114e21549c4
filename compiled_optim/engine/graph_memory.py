"""Keeps the memory that a CUDA graph has captured from being handed back."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from .matrices import PeriodicStep


@dataclass
class CapturedSteps:
    """An optimizer's steps in one graph of this package. Whoever holds the graph holds this."""

    memory: list[object] = field(default_factory=list)
    # Those that may be followed by work which no graph holds.
    periodic: list[PeriodicStep] = field(default_factory=list)


class GraphMemory:
    def __init__(self) -> None:
        # Nothing says when a graph that the user has captured is gone, so its memory stays.
        self._of_user_graphs: list[object] = []
        # None unless this package is capturing a graph.
        self.capture: CapturedSteps | None = None

    def keep(self, *things: object) -> None:
        kept = self._of_user_graphs if self.capture is None else self.capture.memory
        kept.extend(things)

    @contextlib.contextmanager
    def capturing(self) -> Iterator[CapturedSteps]:
        outer = self.capture
        self.capture = CapturedSteps()
        try:
            yield self.capture
        finally:
            self.capture = outer
