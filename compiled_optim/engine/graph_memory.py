"""Keeps the memory that a CUDA graph has captured from being handed back."""

import contextlib
from collections.abc import Iterator


class GraphMemory:
    def __init__(self) -> None:
        # Nothing says when a graph that the user has captured is gone, so its memory stays.
        self._kept_for_good: list[object] = []
        # What the graph that this package is capturing will hold.
        self.lent: list[object] | None = None

    def keep(self, *things: object) -> None:
        (self._kept_for_good if self.lent is None else self.lent).extend(things)

    @contextlib.contextmanager
    def lending(self) -> Iterator[list[object]]:
        """Whoever holds the graph of this block also holds the memory that it uses."""
        before, self.lent = self.lent, []
        try:
            yield self.lent
        finally:
            self.lent = before
