"""What stands in a rule's graph wherever it is not elementwise. These are never called."""

from typing import NoReturn

import torch
from torch import Tensor


def reduction(value: Tensor, unit: str, kind: str) -> NoReturn:
    """The "sum" or "max" over a unit."""
    raise NotImplementedError


def shared_sum(value: Tensor, per: str, number: int) -> NoReturn:
    """A sum over tensors. Its number finds its key in `Program.exchanges`."""
    raise NotImplementedError


def map_matrices(value: Tensor, number: int, dtype: torch.dtype) -> NoReturn:
    """The rule's matrix function of this number."""
    raise NotImplementedError
