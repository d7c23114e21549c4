"""Keeps the memory that a CUDA graph has captured from being handed back."""

import contextlib
from collections.abc import Iterator


class GraphMemory:
    def __init__(self) -> None:
        # Nothing says when a graph that the user has captured is gone, so its memory stays.
        self._kept = self._kept_for_good = list[object]()

    @property
    def lent(self) -> list[object] | None:
        return None if self._kept is self._kept_for_good else self._kept

    def keep(self, *things: object) -> None:
        self._kept.extend(things)

    @contextlib.contextmanager
    def lending(self) -> Iterator[list[object]]:
        """Whoever holds the graph of this block also holds the memory that it uses."""
        before, self._kept = self._kept, []
        try:
            yield self._kept
        finally:
            self._kept = before
