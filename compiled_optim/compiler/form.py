"""How a rule sees a tensor of any shape: as `[rows, middle, last]`, in the order of its memory."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from .states import spanned_dims


@dataclass(frozen=True)
class Form:
    """The units below the whole tensor that a rule uses."""

    units: frozenset[str]
    # Which of `BLOCKS` its 8-bit state has, if any. They run along the last of the three.
    block: str | None = None

    @property
    def flat(self) -> bool:
        return not self.units

    @property
    def columns(self) -> bool:
        return "column" in self.units

    @property
    def stacked(self) -> bool:
        """Whether the tensor is a stack of matrices, each of which is one of the fold's rows."""
        return not self.units.isdisjoint(("matrix", "matrix_column"))

    @property
    def middle(self) -> bool:
        """Whether rows must be told apart from the slices that hold them."""
        return self.stacked or ("row" in self.units and len(self.units) > 1)

    def fold(self, shape: Sequence[int]) -> tuple[int, int, int]:
        if self.flat:
            return 1, 1, math.prod(shape)
        if self.stacked:
            return math.prod(shape[:-2]), shape[-2], shape[-1]
        if self.middle:
            return shape[0], math.prod(shape[1:-1]), shape[-1]
        if "row" in self.units:
            return math.prod(shape[:-1]), 1, shape[-1]
        return shape[0], 1, math.prod(shape[1:])

    def reduced_dims(self, ndim: int) -> Collection[int]:
        """Those along which a unit must lie within one tile."""
        return {dim for unit in self.units - {"column"} for dim in spanned_dims(unit, ndim)}
