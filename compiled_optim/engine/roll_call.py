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
from .state import Seen, State

_ROW_FIELDS = 7


@functools.cache
def library() -> ctypes.CDLL | None:
    source = resources.files(__package__).joinpath("roll_call.cpp").read_text("utf-8")
    try:
        # Its cache key must change with torch, whose structures it reads.
        native = private.load_native(f"// torch {torch.__version__}\n{source}")
        probe = torch.empty(0, device="cpu")
        if not native.wraps(ctypes.py_object(probe), ctypes.c_void_p(private.native_handle(probe))):
            raise RuntimeError(f"torch {torch.__version__} lays its tensors out in an unknown way")
        return native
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
        self._native, self._count = native, ctypes.c_int64(len(params))
        # The rows point at these.
        self._tensors = [(p, weights.get(n), homes.get(n)) for n, p in enumerate(params)]
        self._rows = (ctypes.c_uint64 * (_ROW_FIELDS * len(params)))()
        native.enrol(self._rows, ctypes.py_object(self._tensors))
        self._present = ctypes.create_string_buffer(len(params))

    def state_holds(self, state: State, seen: Seen) -> bool:
        objects = map(ctypes.py_object, (state, seen.values, seen.windows))
        return bool(self._native.holds(*objects, seen.addresses))

    def take(self) -> bytes | None:
        """Gather the gradients and say which parameters have one; None if anything is unusual."""
        usual = self._native.take(self._rows, self._count, self._present)
        return self._present.raw if usual else None
