"""Counts a graphed function's replays, plain calls and captures, for `explain()`."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

# A cause may name a value, and so be new each time.
_MOST_CAUSES = 20
_AS_ONE_EVENT = {
    "keeps changing": "has changed",
    "keep changing": "have changed",
    "keep moving": "have moved",
}


class CallStats:
    def __init__(self) -> None:
        self.replays = 0
        self._plain_calls: Counter[str] = Counter()
        self._captures: Counter[str] = Counter()

    def note_plain_call(self, cause: str) -> None:
        _count(self._plain_calls, cause)

    @contextmanager
    def counting_only_captures(self) -> Iterator[None]:
        before = self._plain_calls.copy()
        try:
            yield
        finally:
            self._plain_calls = before

    def note_capture(self, cause: str) -> None:
        """A cause is worded for a warning, so this drops its advice and its "keeps"."""
        event = cause.split(". ")[0]
        for repeated, once in _AS_ONE_EVENT.items():
            event = event.replace(repeated, once)
        _count(self._captures, event)

    def explain(self, name: str) -> str:
        totals = [
            _counted(self.replays, "replay"),
            _counted(self._plain_calls.total(), "plain call"),
            _counted(self._captures.total(), "capture"),
        ]
        lines = [f"{name}(): {', '.join(totals)}"]
        for title, causes in (("Plain calls:", self._plain_calls), ("Captures:", self._captures)):
            if causes:
                lines.append(title)
            lines += [f"{count:8}  {cause.strip()}" for cause, count in causes.most_common()]
        return "\n".join(lines)


def _count(causes: Counter[str], cause: str) -> None:
    if cause not in causes and len(causes) >= _MOST_CAUSES:
        cause = "other causes"
    causes[cause] += 1


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"
