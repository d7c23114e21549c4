"""The operations of 8-bit state that kernels have their own forms of.

Blocks run along the last dimension. A kernel's tile is one block wide.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, fx

from .states import BLOCK

_Function = TypeVar("_Function", bound=Callable[..., Tensor])


def _kept_whole(function: _Function) -> _Function:
    """On a symbolic tensor, the call becomes one node of the graph."""

    @functools.wraps(function)
    def call(value: Any, *others: Any) -> Any:
        if isinstance(value, fx.Proxy):
            return value.tracer.create_proxy("call_function", call, (value, *others), {})
        return function(value, *others)

    return cast(_Function, call)


@_kept_whole
def largest(magnitudes: Tensor) -> Tensor:
    """For each block, the last of which may be short."""
    if missing := -magnitudes.shape[-1] % BLOCK:
        magnitudes = torch.nn.functional.pad(magnitudes, (0, missing))
    return magnitudes.unflatten(-1, (magnitudes.shape[-1] // BLOCK, BLOCK)).amax(-1)


@_kept_whole
def spread(numbers: Tensor, like: Tensor) -> Tensor:
    """Each block's number, for each of its elements."""
    return numbers.unsqueeze(-1).expand(*numbers.shape, BLOCK).flatten(-2)[..., : like.shape[-1]]


@_kept_whole
def held(value: Tensor) -> Tensor:
    """A kernel keeps this while it finds the scale, and does not compute it again."""
    return value


@_kept_whole
def root(value: Tensor, power: int) -> Tensor:
    """The fourth or the eighth, for which five digits will do."""
    return (value.sqrt() if power == 8 else value).sqrt().sqrt()
