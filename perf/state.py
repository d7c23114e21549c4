"""How much memory an optimizer's state takes."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer


def _tensor_bytes(value: Any) -> int:
    if isinstance(value, Mapping):
        return sum(map(_tensor_bytes, value.values()))
    if isinstance(value, list | tuple):
        return sum(map(_tensor_bytes, value))
    return value.nbytes if isinstance(value, Tensor) else 0


def state_bytes(optimizer: Optimizer) -> int:
    """Of every tensor that it keeps for a weight, scales and counts included."""
    return _tensor_bytes(optimizer.state_dict()["state"])
