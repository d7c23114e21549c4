"""Finds the line of the user's own code that builds each optimizer."""

import functools
import linecache
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch.optim import Optimizer


class Origin(NamedTuple):
    """Where an optimizer was built, as "file:number", and the text of that line."""

    location: str
    line: str


@contextmanager
def tracking_origins() -> Iterator[Mapping[Optimizer, Origin]]:
    """Maps each optimizer built inside the block to the nearest call in the user's own code."""
    origins: WeakKeyDictionary[Optimizer, Origin] = WeakKeyDictionary()
    original = Optimizer.__init__

    @functools.wraps(original)
    def remember(self: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if origin := _find_origin(self, sys._getframe(1)):
            origins[self] = origin

    Optimizer.__init__ = remember  # type: ignore[method-assign]
    try:
        yield origins
    finally:
        if Optimizer.__init__ is remember:  # otherwise the script has patched it too
            Optimizer.__init__ = original  # type: ignore[method-assign]


def _find_origin(optimizer: Optimizer, caller: FrameType) -> Origin | None:
    for frame, number in traceback.walk_stack(caller):
        if _module(frame).startswith("compiled_optim.tool.cli"):
            break  # the frames beyond are those that started the command
        if is_user_code(frame) and not _constructs(frame, optimizer):
            path = frame.f_code.co_filename
            linecache.checkcache(path)
            return Origin(f"{path}:{number}", linecache.getline(path, number).strip())
    return None


def is_user_code(frame: FrameType) -> bool:
    """Whether the frame runs neither an installed package nor the standard library."""
    if _module(frame).partition(".")[0] == "compiled_optim":
        return False
    file = Path(frame.f_code.co_filename)
    is_installed = {"site-packages", "dist-packages"} & set(file.parts)
    standard_library = Path(linecache.__file__).parent
    return not (is_installed or file.is_relative_to(standard_library) or "<frozen" in file.name)


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _constructs(frame: FrameType, optimizer: Optimizer) -> bool:
    # Reading `f_locals` pins a frame's values, so only constructors are asked.
    return frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is optimizer
