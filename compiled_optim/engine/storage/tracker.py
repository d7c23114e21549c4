"""A short cut through the bookkeeping of a compiled step.

Checking each parameter, noting its address and its gradient's, and bumping its version are several
Python loops, which for small tensors cost more than the update. One native loop does the same as
long as all is as usual. It has no arithmetic, and knows no rule.
"""

import ctypes
from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import resources
from typing import Any, NewType

import torch
from torch import Tensor

from compiled_optim._torch import private

# The functions of tracker.cpp, once that has been built and loaded. Nothing waits for it.
library: Any = None
# Gradients that are in the address tables. Their memory lasts as long as this does.
Tracked = NewType("Tracked", object)


def source() -> str:
    folder = resources.files(private.__package__)
    names = ("tracker.cpp", "gradients.cpp")
    return "".join(folder.joinpath(name).read_text("utf-8") for name in names)


def install(native: ctypes.PyDLL) -> None:
    global library
    native.functions.argtypes = (ctypes.py_object, ctypes.c_void_p)
    native.functions.restype = ctypes.py_object
    probe = torch.empty(0, device="cpu")
    library = native.functions(probe, private.native_handle(probe))


class Tracker:
    def __init__(self, params: list[Tensor], cells: Mapping[int, Sequence[int]]) -> None:
        """`cells` has, by index, the fields of a `Row` from `weight` to `status`."""
        self._rows = array("Q")
        for index in range(len(params)):
            self._rows.extend((*cells.get(index, (0,) * 3), 0, 0, 0))
        where = params, self._rows.buffer_info()[0], len(params)
        # Fills the address tables and the statuses, and bumps the versions. It returns None if
        # anything is unusual, and else also whether a status or a weight's address has changed.
        self.take: Callable[[], tuple[Tracked, bool] | None] = partial(library.take, *where)
        library.enrol(*where)
