"""Finds the line that builds each optimizer."""

import functools
import linecache
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from torch.optim import Optimizer


@dataclass(frozen=True)
class Site:
    location: str
    line: str


@contextmanager
def construction_sites() -> Iterator[Mapping[Optimizer, Site]]:
    """Maps each optimizer built inside the block to the nearest line of the user's own code."""
    sites: WeakKeyDictionary[Optimizer, Site] = WeakKeyDictionary()
    original = Optimizer.__init__

    @functools.wraps(original)
    def remember(self: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        for frame, number in traceback.walk_stack(sys._getframe(1)):
            code = frame.f_code
            in_library = {"site-packages", "dist-packages"} & set(Path(code.co_filename).parts)
            # Reading `f_locals` pins a frame's values, so only constructors are asked.
            in_subclass = code.co_name == "__init__" and frame.f_locals.get("self") is self
            if not in_library and not in_subclass:
                line = linecache.getline(code.co_filename, number).strip()
                sites[self] = Site(f"{code.co_filename}:{number}", line)
                break

    Optimizer.__init__ = remember  # type: ignore[method-assign]
    try:
        yield sites
    finally:
        Optimizer.__init__ = original  # type: ignore[method-assign]
