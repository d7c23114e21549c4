"""Saves the histories of weights that are rounded at random.

torch.distributed.checkpoint demands of a checkpoint every key that the optimizer has, so they are
no key. They are an attribute of the saved state, as `_metadata` is of a module's.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..storage import histories

_ATTRIBUTE = "rounding_histories"


def with_histories(params: Sequence[Tensor], state: dict[Any, Any]) -> dict[Any, Any]:
    if not (saved := histories.read(params)):
        return state
    marked = OrderedDict(state)
    setattr(marked, _ATTRIBUTE, saved)
    return marked


def restore(params: Sequence[Tensor], state: Any) -> None:
    histories.write(params, getattr(state, _ATTRIBUTE, {}))
