"""How tensors of any shape become the `[tiles, rows, middle, last]` operands of one kernel.

Each tile belongs to one tensor. A rule that only sums over whole tensors gets flat tiles of
`BLOCK` elements. A rule with smaller units gets tiles that follow the tensor's own shape.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

BLOCK = 256
TILE_ROWS = 16
# Launches start at multiples of this many tiles, which keeps every operand aligned.
LAUNCH_TILES = 16
ALIGNMENT = 16

# From this many elements, a launch of its own costs a tensor less than copying its gradient.
LARGE = {"cpu": 2**18, "cuda": 2**19}
# A DTensor's shard cannot move, so staying small would also cost a copy in and a copy out.
LARGE_SHARD = {"cpu": 2**16, "cuda": 2**19}
# From this many, a tensor goes through all its passes by itself. On a CPU the later ones then
# find part of it in cache. On CUDA its tiles would be too many for one thread block to add up.
APART = {"cpu": 3 * 2**19, "cuda": 2**23}
# Elements per launch. Eager temporaries stay small; compiled kernels index with 32 bits.
EAGER_LAUNCH = {"cpu": 2**18, "cuda": 2**23}
COMPILED_LAUNCH = 2**30


class Span(NamedTuple):
    """A run of equal tiles: the operand of one launch."""

    first_tile: int
    start: int
    shape: tuple[int, int, int, int]

    def of(self, memory: Tensor) -> Tensor:
        """The span, counted from the first element of a dense tensor."""
        _, rows, middle, last = self.shape
        strides = (rows * middle * last, middle * last, last, 1)
        return memory.as_strided(self.shape, strides, memory.storage_offset() + self.start)

    def tiles_of(self, per_tile: Tensor) -> Tensor:
        return per_tile[self.first_tile : self.first_tile + self.shape[0]]

    def split(self, limit: int) -> Iterator["Span"]:
        tiles, *tile = self.shape
        size = math.prod(tile)
        if size == 0:
            return
        stride = max(limit // size // LAUNCH_TILES, 1) * LAUNCH_TILES
        for done in range(0, tiles, stride):
            shape = (min(stride, tiles - done), *self.shape[1:])
            yield Span(self.first_tile + done, self.start + done * size, shape)


@dataclass(frozen=True)
class Form:
    """The units that a rule uses, which decide the shape of its tiles."""

    units: frozenset[str]

    @property
    def flat(self) -> bool:
        return not self.units

    @property
    def columns(self) -> bool:
        return "column" in self.units

    @property
    def middle(self) -> bool:
        """Whether rows must be told apart from the slices that hold them."""
        return "row" in self.units and len(self.units) > 1

    @property
    def symbols(self) -> tuple[str | int, ...]:
        """An operand's shape, with names for the sizes that vary."""
        if self.flat:
            return ("tiles", 1, 1, BLOCK)
        return ("tiles", "rows" if self.columns else 1, "middle" if self.middle else 1, "last")

    def fold(self, shape: Sequence[int]) -> tuple[int, int, int]:
        """A tensor's shape as (first, middle, last); flat tensors are padded to whole blocks."""
        if self.flat:
            return -(-math.prod(shape) // BLOCK), 1, BLOCK
        if self.middle:
            return shape[0], math.prod(shape[1:-1]), shape[-1]
        if "row" in self.units:
            return math.prod(shape[:-1]), 1, shape[-1]
        return shape[0], 1, math.prod(shape[1:])

    def reduced_dims(self, ndim: int) -> Collection[int]:
        dims = {"slice": range(1, ndim), "row": [ndim - 1], "column": [0]}
        return {dim for unit in self.units for dim in dims[unit]}

    def fits(self, tensor: Tensor) -> bool:
        """Whether the tensor's memory, read in order, is its tiles."""
        if tensor.is_contiguous():
            return True
        if not is_dense(tensor) or "row" in self.units:
            return False
        return self.flat or tensor.shape[0] == 1 or tensor.stride(0) == tensor[0].numel()


def memory_order(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.ndim), key=tensor.stride, reverse=True)


def is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or tensor.permute(memory_order(tensor)).is_contiguous()


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape)))


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
