"""Keeps our way to the terminal open while a script wraps, redirects or closes its streams."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

NAMES = ("stdout", "stderr")
# A wrapper closes what it wraps when it is freed, so the script's streams live on until exit.
_scripts_streams: list[Any] = []


@contextmanager
def kept_streams() -> Iterator[Callable[[], None]]:
    """Yield a function after which `sys.stdout` and `sys.stderr` lead where they did at first."""
    originals = {name: getattr(sys, name) for name in NAMES}
    with ExitStack() as stack:
        spares = {name: _duplicate(stream, stack) for name, stream in originals.items()}

        def reclaim() -> None:
            for name, original in originals.items():
                theirs = getattr(sys, name)
                if theirs is not original:
                    _scripts_streams.append(theirs)
                # Python flushes whichever is in place at exit, and fails on a detached one.
                stack.callback(setattr, sys, name, original if _flush(original) else theirs)
                _flush(theirs)
                setattr(sys, name, spares[name])

        yield reclaim


def _duplicate(stream: Any, stack: ExitStack) -> Any:
    """A stream on a descriptor of its own, or `stream` itself if it has none."""
    try:
        descriptor = os.dup(stream.fileno())
    except (AttributeError, OSError, ValueError):
        return stream
    encoding = getattr(stream, "encoding", None)
    return stack.enter_context(
        open(descriptor, "w", buffering=1, encoding=encoding, errors="backslashreplace")
    )


def _flush(stream: Any) -> bool:
    """Flush the stream if it is still usable, and return whether it is."""
    with suppress(Exception):  # the script's stream may be any object, in any state
        stream.flush()
        return True
    return False
