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

_PACKAGE, _TORCH = (
    str(path) + os.sep for path in (Path(__file__).parents[1], Path(torch.__file__).parent)
)
_STANDARD = sysconfig.get_path("stdlib") + os.sep


class Role(Enum):
    # Its reads and writes count.
    TRACED = "traced"
    # Its own do not count, but those of the code that it calls do.
    PASSAGE = "passage"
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
    *_under(_PACKAGE, "graphs/recording.py", "graphs/obstacles.py", "graphs/sightings.py"),
)
_PASSAGES = (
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
_ENTRY = _under(_PACKAGE, "graphs/runs.py")


def role_of(code: CodeType) -> Role:
    role = _role_of_file(code.co_filename)
    if role is Role.PASSAGE and code.co_name == "_update" and code.co_filename.startswith(_PACKAGE):
        return Role.ENGINE
    is_housekeeping = code.co_name == "<module>" or code.co_qualname in _WEAK_CALLBACKS
    return Role.IGNORED if is_housekeeping else role


@functools.cache
def _role_of_file(filename: str) -> Role:
    if filename.startswith(_ENGINE):
        return Role.ENGINE
    if filename.startswith(_IGNORED):
        return Role.IGNORED
    is_passage = filename.startswith(_PASSAGES) and not filename.startswith(_TRACED)
    return Role.PASSAGE if is_passage else Role.TRACED


def is_inside_engine() -> bool:
    """Asked for every operation, so it looks at as little of each frame as it can."""
    frame: FrameType | None = sys._getframe(3)
    while frame is not None:
        filename = frame.f_code.co_filename
        if filename.startswith(_PACKAGE):
            if filename in _ENTRY:
                break
            if role_of(frame.f_code) is Role.ENGINE:
                return True
        frame = frame.f_back
    return False


def is_library(filename: str) -> bool:
    """Only messages ask this. What is watched does not depend on it."""
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(Path(filename).parts)
    return is_installed or filename.startswith((_PACKAGE, _TORCH, _STANDARD, "<frozen"))


class Line(NamedTuple):
    filename: str
    number: int
    function: str

    def __str__(self) -> str:
        """As a traceback shows it."""
        text = linecache.getline(self.filename, self.number).strip()
        return f'  File "{self.filename}", line {self.number}, in {self.function}\n    {text}\n'


def stack_of_the_call() -> list[Line]:
    """From the innermost frame outward, without those that only pass an operation on."""
    lines, frame = [], sys._getframe(1)
    while frame is not None and frame.f_code.co_filename not in _ENTRY:
        code = frame.f_code
        if role_of(code) is Role.TRACED:
            lines.append(Line(code.co_filename, frame.f_lineno, code.co_name))
        frame = frame.f_back  # type: ignore[assignment]
    return lines


def users_part(stack: list[Line]) -> int:
    """The index of the user's innermost line. If all is installed, the outermost is theirs."""
    own = (index for index, line in enumerate(stack) if not is_library(line.filename))
    return next(own, len(stack) - 1)


def show(stack: list[Line]) -> str:
    """The user's line, and the line in a library that it led to."""
    if not stack:
        return ""
    index = users_part(stack)
    inside = [line for line in stack[:index] if not line.filename.startswith(_TORCH)] or stack[
        :index
    ]
    return "".join(map(str, [stack[index], *inside[:1]]))


def depth_of_caller() -> int:
    """The `stacklevel` of the first frame outside this package, for whoever calls this."""
    frame, depth = sys._getframe(1), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, depth = frame.f_back, depth + 1
    return depth
