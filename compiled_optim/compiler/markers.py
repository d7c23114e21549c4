"""What stands in a rule's graph wherever it is not elementwise. These are never called."""

from typing import NoReturn

from torch import Tensor


def reduction(value: Tensor, unit: str, kind: str) -> NoReturn:
    """The "sum" or "max" over a unit."""
    raise NotImplementedError


def shared_sum(value: Tensor, per: str, number: int) -> NoReturn:
    """A sum over tensors. Its number finds its key in `Program.exchanges`."""
    raise NotImplementedError


def matrix_call(operands: tuple[Tensor, ...], earlier: Tensor | None) -> NoReturn:
    """A matrix function. The node's `meta` has its number, its `fills` and its `results`."""
    raise NotImplementedError


def matrix_result(call: Tensor, index: int) -> NoReturn:
    """One of the values that a matrix function has returned."""
    raise NotImplementedError
