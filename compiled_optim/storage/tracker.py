"""A short cut through the bookkeeping of a compiled step.

Checking each parameter, noting its address and its gradient's, and bumping its version are several
Python loops, which for small tensors cost more than the update. One native loop does the same as
long as all is as usual. It has no arithmetic, and knows no rule.
"""

import ctypes
import weakref
from array import array
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from functools import partial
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
    native.wraps.argtypes, native.holds.argtypes = (thing, address), (thing, thing, address)
    native.recognise.argtypes = (thing, address, number)
    native.enrol.argtypes = native.take.argtypes = (address, number)
    native.release.argtypes = (address, number, number)
    probe = torch.empty(0, device="cpu")
    if not native.wraps(probe, private.native_handle(probe)):
        raise RuntimeError(f"torch {torch.__version__} lays its tensors out in an unknown way")
    library = native


class Tracker:
    def __init__(self, params: list[Tensor], cells: Mapping[int, Sequence[int]]) -> None:
        """`cells` has, by index, the fields of a `Row` from `weight` to `is_misaligned`."""
        assert library is not None
        self._params, self._rows = params, array("Q")
        for param_index, param in enumerate(params):
            self._rows.extend((id(param), 0, *cells.get(param_index, (0,) * 5), *(0,) * 5))
        where = (self._rows.buffer_info()[0], len(params))
        # Fills the address tables and the statuses, bumps the versions, and returns an `Outcome`.
        self.take: Callable[[], int] = partial(library.take, *where)
        # Lets go of the gradients that `take` has kept alive.
        self.release: Callable[[], object] = partial(library.release, *where, False)
        if not library.enrol(*where):
            self.take = lambda: Outcome.UNUSUAL
        weakref.finalize(self, _release_all, library, self._rows, len(params)).atexit = False


def _release_all(native: ctypes.PyDLL, rows: "array[int]", count: int) -> None:
    native.release(rows.buffer_info()[0], count, True)
