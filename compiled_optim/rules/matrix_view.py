"""How a group's options read a weight as matrices whose rows are a layer's outputs."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from torch import Tensor

VIEWS = (None, "filters", "transposed", "transposed_stacks")


@dataclass(frozen=True)
class MatrixView:
    # Whether the first of three dimensions counts matrices, and whether they are stored (in, out).
    is_stack: bool
    is_transposed: bool
    # The blocks of rows that are matrices of their own: their sizes, or how many equal ones.
    blocks: tuple[int, ...] | int

    @classmethod
    def of(cls, option: Callable[[str], Any], ndim: int) -> "MatrixView":
        view, sizes = option("matrix_view"), option("split_sizes")
        is_transposed = ndim in {"transposed": (2, 3), "transposed_stacks": (3,)}.get(view, ())
        blocks = int(option("num_heads") or 1) if sizes is None else tuple(map(int, sizes))
        return cls(ndim == 3 and view != "filters", is_transposed, blocks)

    def sides(self, shape: Sequence[int]) -> tuple[int, int]:
        """The rows and columns of a matrix before it is split."""
        first, *others = shape[1:] if self.is_stack else shape
        return (others[0], first) if self.is_transposed else (first, math.prod(others))

    def upright(self, matrices: Tensor) -> Tensor:
        return matrices.mT if self.is_transposed else matrices

    def split(self, matrices: Tensor) -> Iterator[Tensor]:
        """Views of upright matrices as `[batch, blocks, rows, columns]`, one for each run of equal
        blocks."""
        if isinstance(self.blocks, int):
            yield matrices.unflatten(1, (self.blocks, -1))
            return
        runs = [(len(list(run)), size) for size, run in groupby(self.blocks)]
        for run, rows in zip(runs, matrices.split([n * size for n, size in runs], 1), strict=True):
            yield rows.unflatten(1, run)
