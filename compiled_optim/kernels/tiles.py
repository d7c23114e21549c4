"""The loops in which a stage runs over a tensor, and the tiles into which they are cut.

A rule sees a tensor as `[rows, middle, last]`. Neighbours among these three that all of a stage's
operands treat alike become one axis, so most stages have a single one.
"""

import functools
import math
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from compiled_optim.compiler.lowering import Stage
from compiled_optim.compiler.operands import SUMMED_DIMS, Ref, Role
from compiled_optim.compiler.states import BLOCK
from compiled_optim.devices import DeviceKind, Tiling

Shape = tuple[int, ...]
# For each axis, the dimensions that it joins.
LoopAxes = tuple[tuple[int, ...], ...]


class Cut(NamedTuple):
    """Along each axis: a tensor's extent, a tile's length, and the number of tiles."""

    extents: Shape
    lengths: Shape
    counts: Shape

    def row(self, first_tile: int) -> list[int]:
        """The tensor's row in a launch's table of cuts."""
        return [first_tile, *self.extents, *self.lengths, *self.counts]


class Loops(NamedTuple):
    axes: LoopAxes
    # The axes that the stage's sums remove.
    summed: Shape
    # Whether the innermost axis is too short for vectors.
    is_short: bool
    tiling: Tiling
    # The extents of all axes but the first, if the kernel is compiled for these alone.
    fixed: Shape = ()
    # Whether the tensor is nothing but whole blocks, which then take the place of its rows.
    is_blocks: bool = False

    def cut(self, shape: Shape) -> Cut:
        tiling = self.tiling
        extents = _extents(self.axes, shape)
        if self.is_blocks:
            extents = (math.prod(extents) // BLOCK, BLOCK)
        lengths = [min(extents[-1], tiling.width)]
        for axis in reversed(range(len(extents) - 1)):
            # A power of two fills whole thread blocks.
            room = 1 << ((tiling.size // math.prod(lengths)).bit_length() - 1)
            if axis in self.summed:
                room = min(room, tiling.height)
            lengths.insert(0, min(extents[axis], room))
        counts = (-(-extent // length) for extent, length in zip(extents, lengths, strict=True))
        return Cut(extents, tuple(lengths), tuple(counts))


def varies(stage: Stage, ref: Ref, dim: int) -> bool:
    """Whether the operand's values differ along this dimension of `[rows, middle, last]`."""
    if stage.scope == "tensor":  # it adds up what the tiles have left of each sum
        return ref.role is Role.SUM and dim == 2
    return dim + 1 not in SUMMED_DIMS.get(ref.unit, ())


@functools.cache
def loops_of(stage: Stage, shape: Shape, has_middle: bool, kind: DeviceKind) -> Loops:
    """Without `has_middle`, the second dimension of every tensor is 1."""
    refs = [ref for ref, _ in (*stage.inputs, *stage.outputs)]
    users = {dim: [varies(stage, ref, dim) for ref in refs] for dim in (0, 1, 2)}
    used = [dim for dim in users if any(users[dim]) and (has_middle or dim != 1)]
    axes = tuple(tuple(dims) for _, dims in groupby(used, users.__getitem__)) or ((),)
    if stage.scope == "tensor":
        return Loops(axes, (), False, kind.tilings["tensor_with_sums" if used else "tensor"])

    sums = [ref for ref, _ in stage.outputs if ref.role is Role.SUM]
    summed = tuple(i for i, dims in enumerate(axes) if sums and not varies(stage, sums[0], dims[0]))
    units = {ref.unit for ref in refs} - {"element", "tensor", "group", "all"}
    is_short = "block" not in units and len(axes) > 1 and _extents(axes, shape)[-1] < kind.short_row
    if len(summed) == len(axes):
        name = "sum"
    elif summed:
        name = "row_sum" if len(axes) - 1 in summed else "column_sum"
        if is_short:
            name = f"short_{name}"
    else:
        name = "flat" if is_short or len(axes) == 1 else "rows"
    if "block" in units:
        is_writer = any(ref.unit == "block" for ref, _ in stage.outputs)
        tiling = kind.tilings["blocks" if is_writer else f"blocks_{name}"]
        is_blocks = units == {"block"} and shape[-1] % BLOCK == 0
        return Loops(axes, summed, False, tiling, (BLOCK,) if is_blocks else (), is_blocks)
    fixed = _extents(axes, shape)[1:] if shape[1:] in kind.unrolled else ()
    # A part of a vector pays if its length is known, and it is only loaded.
    if fixed and name == "sum":
        is_short = False
    return Loops(axes, summed, is_short, kind.tilings[name], fixed)


def _extents(axes: LoopAxes, shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[dim] for dim in dims) for dims in axes)
