"""The first values of state that has a shape of its own."""

import zlib
from typing import Any

import torch
from torch import Tensor

from .mistakes import at
from .states import InitialValues
from .tracing import is_symbol


def initial_values(
    name: str, initial: Any, shape: tuple[int, ...], dtype: torch.dtype
) -> InitialValues:
    """A copy on the CPU of a tensor, or of what a function of the shape returns."""
    if callable(initial) and not is_symbol(initial):
        # A rule is recorded more often on some ranks than on others, which must not show.
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.manual_seed(zlib.crc32(name.encode()))
            initial = initial(shape)
    if not isinstance(initial, Tensor) or initial.is_complex() or initial.is_meta:
        found = "one of the rule's values" if is_symbol(initial) else repr(initial)
        kinds = "a number, a tensor of real numbers, or a function from the shape to such a tensor"
        raise TypeError(at(f"`initial` for {name!r} must be {kinds}, not {found}"))
    sides = zip(reversed(initial.shape), reversed(shape), strict=False)
    if initial.ndim > len(shape) or any(own not in (1, needed) for own, needed in sides):
        found = f"`initial` for {name!r} has the shape {tuple(initial.shape)}"
        raise ValueError(at(f"{found}, which does not broadcast to {shape}"))
    return InitialValues(initial.detach().to("cpu", dtype, copy=True))
