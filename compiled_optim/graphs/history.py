"""What has become of a graphed function's calls."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

# A cause may name a value, and so be new each time.
_MOST_CAUSES = 20


class History:
    def __init__(self) -> None:
        self.replays = 0
        self._plain_calls, self._captures = Counter[str](), Counter[str]()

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
        """A cause is worded for a warning. One capture calls for no advice."""
        event = cause.split(". ")[0].replace("keeps changing", "has changed")
        _count(
            self._captures,
            event.replace("keep changing", "have changed").replace("keep moving", "have moved"),
        )

    def explain(self, name: str) -> str:
        totals = [
            _counted(self.replays, "replay"),
            _counted(self._plain_calls.total(), "plain call"),
            _counted(self._captures.total(), "capture"),
        ]
        lines = [f"{name}(): {', '.join(totals)}"]
        for title, causes in (("Plain calls:", self._plain_calls), ("Captures:", self._captures)):
            lines += [title] if causes else []
            lines += [f"{count:8}  {cause.strip()}" for cause, count in causes.most_common()]
        return "\n".join(lines)


def _count(causes: Counter[str], cause: str) -> None:
    causes[cause if cause in causes or len(causes) < _MOST_CAUSES else "other causes"] += 1


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
