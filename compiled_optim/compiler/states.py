"""What a program keeps between steps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# Kept as one number in the parameter groups, not in a parameter's state.
WIDE = ("group", "optimizer")
# Of a shape that the rule has given. Only matrix functions touch it, and every rank has all of it.
SHAPED = "shaped"
# This many elements share a scale, and fewer at the end of a run. A run is a slice, a row, or a
# slice in the order of channels-last memory.
BLOCK, BLOCKS = 64, ("slice_block", "row_block", "channel_block")


@dataclass(frozen=True, eq=False)
class InitialValues:
    """They are compared by value, as the programs that hold them are."""

    tensor: Tensor

    def __eq__(self, other: object) -> bool:
        return isinstance(other, InitialValues) and torch.equal(self.tensor, other.tensor)

    def __hash__(self) -> int:
        return hash(self.tensor.shape)


@dataclass(frozen=True)
class StateSpec:
    # What shares a value as the rule says it, and as kernels do: a row of one is an element.
    per: str
    unit: str
    dtype: torch.dtype
    initial: float = 0.0
    is_count: bool = False
    is_rounded_at_random: bool = False
    # For a flag that a checkpoint may leave out: the key whose presence sets it.
    implied_by: str | None = None
    # Whether a checkpoint from elsewhere may lack it.
    optional: bool = False
    shape: tuple[int, ...] | None = None
    # What state of a shape of its own starts as, where that is not one number.
    values: InitialValues | None = None

    def shape_for(self, weight: Sequence[int]) -> tuple[int, ...]:
        return shape_per(self.per, weight) if self.shape is None else self.shape

    @property
    def starts_at_zero(self) -> bool:
        return self.values is None and not self.initial

    def reset(self, buffer: Tensor) -> Tensor:
        """Give the state's memory the values that it has before the first update."""
        if self.values is None:
            return buffer.fill_(self.initial)
        return buffer.copy_(self.values.tensor, non_blocking=buffer.is_cuda)


def shape_per(per: str, shape: Sequence[int]) -> tuple[int, ...]:
    """The shape of a value that has one number for each such unit of a parameter."""
    if per in ("tensor", "column"):
        return tuple(shape[1:]) if per == "column" else ()
    if per == "row_block":
        return (*shape[:-1], -(-shape[-1] // BLOCK))
    if per in BLOCKS:
        count = -(-math.prod(shape[1:]) // BLOCK)
        ones = (1,) * (len(shape) - 2)
        return (shape[0], *ones, count) if per == "slice_block" else (shape[0], count, *ones)
    dims = spanned_dims(per, len(shape))
    return tuple(1 if dim in dims else size for dim, size in enumerate(shape))


def spanned_dims(unit: str, ndim: int) -> range:
    """The dimensions of a parameter along which one unit extends."""
    start, stop = {
        "element": (0, 0),
        "tensor": (0, None),
        "slice": (1, None),
        "row": (-1, None),
        "column": (0, 1),
        "matrix": (-2, None),
        "matrix_column": (-2, -1),
    }[unit]
    return range(ndim)[start:stop]
