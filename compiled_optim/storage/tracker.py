"""A short cut through the bookkeeping of a compiled step.

Checking each parameter, noting its address and its gradient's, and bumping its version are several
Python loops, which for small tensors cost more than the update. One native loop does the same as
long as all is as usual. It has no arithmetic, and knows no rule.
"""

import ctypes
from array import array
from collections.abc import Mapping, Sequence
from enum import IntEnum
from importlib import resources

import torch
from torch import Tensor

from .._torch import private

# Set once the library has been built and loaded. Nothing waits for that.
library: ctypes.PyDLL | None = None


class Outcome(IntEnum):
    UNUSUAL, USUAL, MOVED = range(3)


def source() -> str:
    return resources.files(__package__).joinpath("tracker.cpp").read_text("utf-8")


def install(native: ctypes.PyDLL) -> None:
    """A PyDLL keeps the GIL, so no other thread changes what is being read."""
    global library
    thing, address, number = ctypes.py_object, ctypes.c_void_p, ctypes.c_int64
    native.wraps.argtypes, native.holds.argtypes = (thing, address), (thing, thing)
    native.describe.argtypes = (thing, address, number)
    native.take.argtypes, native.release.argtypes = (address, number), (address, number, number)
    probe = torch.empty(0, device="cpu")
    if not native.wraps(probe, private.native_handle(probe)):
        raise RuntimeError(f"torch {torch.__version__} lays its tensors out in an unknown way")
    library = native


class Tracker:
    def __init__(self, params: list[Tensor], cells: Mapping[int, Sequence[int]]) -> None:
        """`cells` has, by ordinal, the fields of a `Row` from `weight` to `is_misaligned`."""
        assert library is not None
        self._native, self._params = library, params
        forms = array("Q", bytes(8 * len(params)))
        library.describe(params, forms.buffer_info()[0], False)
        self._rows = array("Q")
        for ordinal, param in enumerate(params):
            found = (forms[ordinal], *cells[ordinal]) if ordinal in cells else (0,) * 6
            self._rows.extend((id(param), *found, 0, 0))
        self._where = (self._rows.buffer_info()[0], len(params))

    def take(self) -> int:
        """Fill the address tables and the marks, and return an `Outcome`."""
        return int(self._native.take(*self._where))

    def release(self, was_written: bool) -> None:
        self._native.release(*self._where, was_written)
