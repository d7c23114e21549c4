"""Decides when watching and capturing a function has stopped paying, and when to try again."""

# One for what is set up late, and one for each graph that is kept.
_MOST_MISSES = 5
# Watching and capturing are slow, so each adds to a debt that many replays pay off.
_COST_OF_WATCHING = 1
_COST_OF_CAPTURE = 2
_REPAID_BY_A_REPLAY = 0.02
_MOST_DEBT = 60.0
# The try that follows a pause is a short one: it may add only so much.
_MISSES_AFTER_PAUSE = 2
_DEBT_AFTER_PAUSE = 15
# In calls. Each pause is twice as long as the last.
_FIRST_PAUSE = 100
_LONGEST_PAUSE = 6400


class Backoff:
    """A miss is a watched call that has brought no capture nearer.

    `replays` is always the function's total count of replays so far.
    """

    def __init__(self) -> None:
        self._misses_in_a_row = 0
        self._debt = 0.0
        self._replays_counted = 0
        self._next_pause = _FIRST_PAUSE
        self._paused_calls_left = 0
        # Why it has last paused.
        self.cause = ""

    def note_watched(self, is_miss: bool, replays: int) -> None:
        self._misses_in_a_row = self._misses_in_a_row + 1 if is_miss else 0
        self._credit(replays)
        self._debt += _COST_OF_WATCHING

    def note_capture(self, replays: int) -> None:
        self._credit(replays)
        self._debt += _COST_OF_CAPTURE

    def should_pause(self, is_miss: bool, replays: int) -> bool:
        self._credit(replays)
        return (is_miss and self._misses_in_a_row >= _MOST_MISSES) or self._debt > _MOST_DEBT

    def pause(self, cause: str) -> None:
        self.cause = cause
        self._paused_calls_left = self._next_pause
        self._next_pause = min(2 * self._next_pause, _LONGEST_PAUSE)
        self._misses_in_a_row = _MOST_MISSES - _MISSES_AFTER_PAUSE
        self._debt = min(self._debt, _MOST_DEBT - _DEBT_AFTER_PAUSE)

    def count_paused_call(self) -> bool:
        """Whether this call falls in a pause, which is then one call shorter."""
        if self._paused_calls_left == 0:
            return False
        self._paused_calls_left -= 1
        return True

    def _credit(self, replays: int) -> None:
        new_replays = replays - self._replays_counted
        self._replays_counted = replays
        if new_replays > 0:
            self._misses_in_a_row = min(self._misses_in_a_row, 1)
        self._debt = max(self._debt - new_replays * _REPAID_BY_A_REPLAY, 0)
