"""What stands in for a loaded cubin: it notes each launch, and may interpret it."""

import ctypes
import functools
from typing import Any, NamedTuple

from compiled_optim._torch.triton import load_function
from compiled_optim.kernels.source import Source
from compiled_optim.kernels.tiles import Cut
from tests.kernels.triton_check.accesses import Fault
from tests.kernels.triton_check.interpreter import interpret

_load = functools.cache(load_function)


class Launched(NamedTuple):
    source: Source
    entry: Any
    # Of each tensor that has tiles in it.
    cuts: list[Cut]


class Function:
    def __init__(self, source, entry, launches, is_interpreted):
        self._source, self._entry, self._launches = source, entry, launches
        self._is_interpreted = is_interpreted

    def bind(self, grid, values):
        if not 0 < grid[0] < 2**31:
            raise Fault(f"CUDA refuses the grid {grid}")
        return functools.partial(self._run, grid[0], values)

    def _run(self, tiles, values):
        self._launches.append(Launched(self._source, self._entry, self._cuts(tiles, *values[:2])))
        if self._is_interpreted:
            interpret(_load(self._entry.meta["name"], self._entry.meta["source"]), values, tiles)

    def _cuts(self, tiles, owners, cuts):
        rank = len(self._source.loops.axes)
        row = ctypes.c_int64 * (1 + 3 * rank)
        tensors = sorted({*(ctypes.c_int32 * tiles).from_address(owners)})
        rows = (row.from_address(cuts + tensor * ctypes.sizeof(row))[1:] for tensor in tensors)
        return [Cut(*(tuple(row[i * rank :][:rank]) for i in range(3))) for row in rows]
