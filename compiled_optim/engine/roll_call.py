"""A short cut through the bookkeeping of a compiled CPU step.

Checking each parameter, fetching its gradient, gathering that and bumping its version are several
Python loops, which for small tensors cost more than the update. One native loop does the same as
long as all is as usual. It has no arithmetic, and knows no rule.
"""

import ctypes
import functools
import warnings
from collections.abc import Mapping, Sequence
from importlib import resources

import torch
from torch import Tensor

from . import private

_ROW_FIELDS = 7


@functools.cache
def library() -> ctypes.CDLL | None:
    source = resources.files(__package__).joinpath("roll_call.cpp").read_text("utf-8")
    try:
        # Its cache key must change with torch, whose structures it reads.
        return private.load_native(f"// torch {torch.__version__}\n{source}")
    except Exception as error:
        cause = str(error).strip()[-300:]
        warnings.warn(
            f"compiled_optim could not build its roll call, so small tensors cost more: {cause}",
            stacklevel=2,
        )
        return None


class RollCall:
    def __init__(
        self,
        native: ctypes.CDLL,
        params: Sequence[Tensor],
        weights: Mapping[int, Tensor],
        homes: Mapping[int, Tensor],
    ) -> None:
        """`weights` are as the plan found them, and `homes` take the gathered gradients."""
        self._params, self._count = params, ctypes.c_int64(len(params))
        self._handles = private.native_handles(params)
        self._rows = (ctypes.c_uint64 * (_ROW_FIELDS * len(params)))()
        self._rows[::_ROW_FIELDS] = [*self._handles]
        for column, tensors in enumerate((weights, homes), 1):
            for ordinal, handle in zip(
                tensors, private.native_handles(tensors.values()), strict=True
            ):
                self._rows[ordinal * _ROW_FIELDS + column] = handle
        self._native = native
        native.enrol(self._rows, self._count)
        self._present = ctypes.create_string_buffer(len(params))

    def state_holds(self, state: object, values: list[object]) -> bool:
        """Whether the entries of `state` hold just these objects, in this order."""
        return bool(self._native.holds(ctypes.py_object(state), ctypes.py_object(values)))

    def take(self) -> bytes | None:
        """Gather the gradients and say which parameters have one; None if anything is unusual."""
        # torch.utils.swap_tensors would leave the rows pointing at tensors that are gone.
        if private.native_handles(self._params) != self._handles:
            return None
        usual = self._native.take(self._rows, self._count, self._present)
        return self._present.raw if usual else None
