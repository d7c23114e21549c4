"""Spreads a costly check of every tensor over several steps."""

from collections.abc import Callable, Sequence
from typing import Any

# The tensors checked in one step: all those of a small model, and any edit of all tensors at once.
CHECKED_PER_STEP = 64


class Rota:
    def __init__(self, tensors: int) -> None:
        self._turns = -(-tensors // CHECKED_PER_STEP) or 1
        self._turn = 0

    def matches(
        self, probe: Callable[..., Any], expected: list[Any], *columns: Sequence[Any]
    ) -> bool:
        """Probe this turn's rows. A failure stays in turn until it has been dealt with."""
        rows = slice(self._turn, None, self._turns)
        if list(map(probe, *(column[rows] for column in columns))) != expected[rows]:
            return False
        self._turn = (self._turn + 1) % self._turns
        return True
