"""Finds the line of the user's own code that builds each optimizer."""

import functools
import linecache
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch.optim import Optimizer


class Place(NamedTuple):
    location: str
    line: str


@contextmanager
def building_places() -> Iterator[Mapping[Optimizer, Place]]:
    """Maps each optimizer built inside the block to the nearest call in the user's own code."""
    places: WeakKeyDictionary[Optimizer, Place] = WeakKeyDictionary()
    original = Optimizer.__init__

    @functools.wraps(original)
    def remember(self: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        stack = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
        for frame in takewhile(
            lambda f: not _module(f).startswith("compiled_optim.tool.cli"), stack
        ):
            if is_users(frame) and not _constructs(frame, self):
                path, number = frame.f_code.co_filename, frame.f_lineno
                linecache.checkcache(path)
                places[self] = Place(f"{path}:{number}", linecache.getline(path, number).strip())
                break

    Optimizer.__init__ = remember  # type: ignore[method-assign]
    try:
        yield places
    finally:
        if Optimizer.__init__ is remember:  # or else the script has put its own on top
            Optimizer.__init__ = original  # type: ignore[method-assign]


def is_users(frame: FrameType) -> bool:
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
