"""Whose code a frame runs, and which lines to show the user."""

import functools
import linecache
import os
import sys
import sysconfig
from enum import Enum
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple

import torch

_PACKAGE = str(Path(__file__).parents[1]) + os.sep
_TORCH = str(Path(torch.__file__).parent) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep


class FrameKind(Enum):
    """How the tracer treats a frame."""

    # Its reads and writes count.
    TRACED = "traced"
    # Its own do not count, but those of the code that it calls do.
    TRANSPARENT = "transparent"
    # Printing and the like, of which nothing counts.
    IGNORED = "ignored"
    # An optimizer's update. The engine looks after what that reads, and after its memory.
    ENGINE = "engine"


def _under(folder: str, *names: str) -> tuple[str, ...]:
    return tuple(folder + name.replace("/", os.sep) for name in names)


_ENGINE = _under(_PACKAGE, "engine/", "core/backward/", "kernels/")
_IGNORED = (
    "<frozen importlib",
    *_under(_STANDARD, "logging/", "warnings.py", "_py_warnings.py", "importlib/", "linecache.py"),
    # The observer's own hooks, which run in the middle of the traced call.
    *_under(_PACKAGE, "graphs/operations/recording.py", "graphs/operations/checks.py"),
    *_under(_PACKAGE, "graphs/observing/tensor_tracker.py"),
)
_TRANSPARENT = (
    _PACKAGE,
    # They keep counts of their own, of compilations and of hooks, that change no result.
    *_under(_TORCH, "_dynamo/", "_compile.py", "utils/hooks.py", "utils/_python_dispatch.py"),
    *_under(_TORCH, "_ops.py", "overrides.py", "_guards.py", "_library/simple_registry.py"),
)
# These run the user's function, or are it as far as tracing goes.
_TRACED = _under(_PACKAGE, "graphs/training_step.py", "tool/demo/")
# A weak container drops an entry whenever its object happens to die.
_WEAK_CALLBACKS = {
    "WeakSet.__init__.<locals>._remove",
    "WeakKeyDictionary.__init__.<locals>.remove",
    "WeakValueDictionary.__init__.<locals>.remove",
    "WeakIdKeyDictionary.__init__.<locals>.remove",
}
# This calls the user's function, so the frames outside it are no part of the call.
_ENTRY = _under(_PACKAGE, "graphs/values/invocation.py")


def kind_of(code: CodeType) -> FrameKind:
    kind = _kind_of_file(code.co_filename)
    # An optimizer's `_update` method is the way into the engine, whichever file it is in.
    is_update = code.co_name == "_update" and code.co_filename.startswith(_PACKAGE)
    if is_update and kind is FrameKind.TRANSPARENT:
        return FrameKind.ENGINE
    is_housekeeping = code.co_name == "<module>" or code.co_qualname in _WEAK_CALLBACKS
    return FrameKind.IGNORED if is_housekeeping else kind


@functools.cache
def _kind_of_file(filename: str) -> FrameKind:
    if filename.startswith(_ENGINE):
        return FrameKind.ENGINE
    if filename.startswith(_IGNORED):
        return FrameKind.IGNORED
    is_transparent = filename.startswith(_TRANSPARENT) and not filename.startswith(_TRACED)
    return FrameKind.TRANSPARENT if is_transparent else FrameKind.TRACED


def is_inside_engine() -> bool:
    """Whether an optimizer's update is running.

    This is asked for every operation, so it looks at as little of each frame as it can.
    """
    frame: FrameType | None = sys._getframe(3)
    while frame is not None:
        filename = frame.f_code.co_filename
        if filename.startswith(_PACKAGE):
            if filename in _ENTRY:
                break
            if kind_of(frame.f_code) is FrameKind.ENGINE:
                return True
        frame = frame.f_back
    return False


def is_library(filename: str) -> bool:
    """Whether the file is not the user's own. This shapes messages, never what is watched."""
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(Path(filename).parts)
    return is_installed or filename.startswith((_PACKAGE, _TORCH, _STANDARD, "<frozen"))


class SourceLine(NamedTuple):
    filename: str
    number: int
    function: str

    def __str__(self) -> str:
        """As a traceback shows it."""
        text = linecache.getline(self.filename, self.number).strip()
        return f'  File "{self.filename}", line {self.number}, in {self.function}\n    {text}\n'


def stack_of_the_call() -> list[SourceLine]:
    """From the innermost frame outward, without those that only pass an operation on."""
    lines = []
    frame = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename not in _ENTRY:
        code = frame.f_code
        if kind_of(code) is FrameKind.TRACED:
            lines.append(SourceLine(code.co_filename, frame.f_lineno, code.co_name))
        frame = frame.f_back  # type: ignore[assignment]
    return lines


def users_part(stack: list[SourceLine]) -> int:
    """The index of the user's innermost line. If all is installed, the outermost is theirs."""
    own = (index for index, line in enumerate(stack) if not is_library(line.filename))
    return next(own, len(stack) - 1)


def show(stack: list[SourceLine]) -> str:
    """The user's line, and the line in a library that it led to."""
    if not stack:
        return ""
    index = users_part(stack)
    inner = stack[:index]
    outside_torch = [line for line in inner if not line.filename.startswith(_TORCH)]
    shown = [stack[index], *(outside_torch or inner)[:1]]
    return "".join(map(str, shown))


def depth_of_caller() -> int:
    """The `stacklevel` of the first frame outside this package, for whoever calls this."""
    frame = sys._getframe(1)
    depth = 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
        depth = depth + 1
    return depth
