"""Decides when watching and capturing a function has stopped paying, and when to try again."""

# One for what is set up late, and one for each graph that is kept.
_MOST_MISSES = 5
# A watched call adds 1 and a capture 2. It takes many replays to make up for either.
_MOST_DEBT, _REPAID_BY_A_REPLAY = 60.0, 0.02
_FIRST_PAUSE, _LONGEST_PAUSE = 100, 6400


class Patience:
    def __init__(self) -> None:
        # Watched calls in a row that have brought no capture nearer.
        self._misses = 0
        self._debt, self._replays = 0.0, 0
        self._pause, self._left = _FIRST_PAUSE, 0
        # Why it has last paused.
        self.cause = ""

    def note_watched(self, is_miss: bool, replays: int) -> None:
        self._misses = self._misses + 1 if is_miss else 0
        self._borrow(1, replays)

    def note_capture(self, replays: int) -> None:
        self._borrow(2, replays)

    def is_spent(self, is_miss: bool, replays: int) -> bool:
        self._borrow(0, replays)
        return (is_miss and self._misses >= _MOST_MISSES) or self._debt > _MOST_DEBT

    def pause(self, cause: str) -> None:
        self.cause, self._left = cause, self._pause
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        # The next try is a short one.
        self._misses, self._debt = _MOST_MISSES - 2, min(self._debt, _MOST_DEBT - 15)

    def waits(self) -> bool:
        """Whether this call falls in a pause."""
        self._left -= (is_paused := self._left > 0)
        return is_paused

    def _borrow(self, amount: float, replays: int) -> None:
        if replays > self._replays:
            self._misses = min(self._misses, 1)
        repaid, self._replays = (replays - self._replays) * _REPAID_BY_A_REPLAY, replays
        self._debt = max(self._debt - repaid, 0) + amount
