"""Whether the switch is on, with which options, and whether the profiler is steering it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

# The options of each call of `enable` that is in force, oldest first.
_requests: dict[object, dict[str, Any]] = {}
_is_paused = ContextVar("is_paused", default=False)


@dataclass
class ProfilerControl:
    """How `profile` steers the switch. Only the profiler writes this."""

    # While this is set, torch does all the work, in all threads.
    is_suspended: bool = False
    # If this is set, it takes the steps of all switched optimizers, and no notices are printed.
    take_step: Callable[..., Any] | None = None


profiler = ProfilerControl()


def add_request(request: object, options: dict[str, Any]) -> None:
    _requests[request] = options


def remove_request(request: object) -> None:
    del _requests[request]


def has_requests() -> bool:
    return bool(_requests)


def options_in_force() -> dict[str, Any]:
    """The options of all requests together. Where they differ, the latest one wins."""
    return {name: value for options in _requests.values() for name, value in options.items()}


def is_on() -> bool:
    return bool(_requests) and not _is_paused.get()


@contextmanager
def paused() -> Iterator[None]:
    """Leave to torch whatever this thread builds, clips, unscales or zeroes in the block."""
    token = _is_paused.set(True)
    try:
        yield
    finally:
        _is_paused.reset(token)
