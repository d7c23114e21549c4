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
        self._source = source
        self._entry = entry
        self._launches = launches
        self._is_interpreted = is_interpreted

    def bind(self, grid, values):
        if not 0 < grid[0] < 2**31:
            raise Fault(f"CUDA refuses the grid {grid}")
        return functools.partial(self._run, grid[0], values)

    def _run(self, tiles, values):
        self._launches.append(Launched(self._source, self._entry, self._cuts(tiles, *values[:2])))
        if self._is_interpreted:
            interpret(_load(self._entry.meta["name"], self._entry.meta["source"]), values, tiles)

    def _cuts(self, tiles, owners, table):
        """The cut of each tensor in a launch, read from the addresses that the kernel gets.

        `owners` has the number of each tile's tensor. In a tensor's row of `table`, the three
        fields of its `Cut` follow one other number.
        """
        rank = len(self._source.loops.axes)
        row_type = ctypes.c_int64 * (1 + 3 * rank)
        cuts = []
        for tensor in sorted(set((ctypes.c_int32 * tiles).from_address(owners))):
            row = row_type.from_address(table + tensor * ctypes.sizeof(row_type))[1:]
            cuts.append(Cut(tuple(row[:rank]), tuple(row[rank : 2 * rank]), tuple(row[2 * rank :])))
        return cuts
