"""In which of a tensor's updates Kron fits its preconditioner anew."""

import math
import threading
from collections.abc import Callable
from functools import lru_cache
from typing import Any

# A number, or a function of how many updates a tensor has had. None stands for `annealed`.
Probability = float | Callable[[int], Any] | None


def annealed(updates: int) -> float:
    """1 for 500 updates, and then falling to 0.03, which it reaches after about 4,000."""
    return min(max(math.exp((500 - updates) / 1000), 0.03), 1.0)


@lru_cache(maxsize=16)  # so that tensors of all shapes share what a schedule has worked out
def schedule_for(probability: Probability) -> Callable[[int], bool] | None:
    """A `when` for `x.batched`. Nothing is drawn: a fit follows the last by 1/probability steps."""
    if probability is None or callable(probability):
        return _Changing(probability or annealed)
    period = math.ceil(1 / probability)
    return None if period == 1 else lambda update: update % period == 0


class _Changing:
    def __init__(self, probability: Callable[[int], Any]) -> None:
        self._probability, self._lock = probability, threading.Lock()
        # For each update so far, counted from 1, whether it has a fit.
        self._has_fit, self._last_fit = bytearray(1), 0

    def __call__(self, update: int) -> bool:
        with self._lock:
            for new in range(len(self._has_fit), update + 1):
                probability = self._probability(new - 1)
                is_due = bool(probability > 0 and new - self._last_fit >= 1 / probability)
                self._has_fit.append(is_due)
                self._last_fit = new if is_due else self._last_fit
        return bool(self._has_fit[update])
