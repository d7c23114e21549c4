"""Runs a cohort's stages as kernels that follow tables, with about one launch a stage.

The launches are the same in every step. All that changes is one table with a few numbers for each
tensor: its addresses, and whether it has a gradient.
"""

import math
from array import array
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compiled_optim._torch import cuda
from compiled_optim.compiler.operands import ACTIVE, GRAD, GROUP, WEIGHT, Ref, Role
from compiled_optim.kernels import loader
from compiled_optim.kernels.drivers import TILE_COST
from compiled_optim.kernels.launch import Launch
from compiled_optim.kernels.tiles import Cut

from .addresses import AddressTable, rows_of
from .launches import LaunchPlan, PlannedLaunch
from .passes import Passes
from .storage import memory
from .storage.slot import Slot
from .sums import Sums, no_terms

# Fewer elements than this are not worth waking other threads for.
_THREADED_FROM = 2**15


class _Tiles(NamedTuple):
    """Each tile's slot, and each slot's row of a `Cut`."""

    owners: Tensor
    cuts: Tensor
    is_threaded: bool


class CompiledPasses(Passes):
    def __init__(
        self, slots: Sequence[Slot], vectors: dict[Ref, Tensor], label: str, table: AddressTable
    ) -> None:
        super().__init__(slots, vectors)
        self._label = label
        self._plan = LaunchPlan(slots)
        self._sums = sums = Sums(slots, self._plan, vectors)
        places = memory.upload([*sums.addresses.values()], torch.int64, self.device)
        self._sum_rows = dict(zip(sums.addresses, places, strict=True))
        planned = [launch for stage in self._plan.by_stage for launch in stage]
        self._tiles = {cuts: _tiles_of(cuts, self.device) for cuts in {p.cuts for p in planned}}
        self.launches = len(planned)

        self._table = table
        self._part = table.parts[slots[0].param_index]
        self._rows = rows_of(slots)
        self._cells = table.cells[self._part]
        self._statuses = self._cells.cast("B")[8 * self._rows[ACTIVE] :][: len(slots)]
        # For each stage, the launches of every step that is not being captured.
        self._usual: list[list[Launch]] = []
        self.follow_buffers()

    def follow_buffers(self) -> None:
        for index, slot in enumerate(self.slots):
            for ref, buffer in slot.buffers.items():
                if ref in self._rows:
                    self._cells[self._rows[ref] + index] = buffer.data_ptr() // buffer.itemsize

    def tracked_cells(self) -> Iterator[tuple[int, tuple[int, ...]]]:
        """For a `Tracker`, which then does the work of `point_at`."""
        start = self._table.on_host[self._part].data_ptr()
        weights, grads, statuses = (start + 8 * self._rows[ref] for ref in (WEIGHT, GRAD, ACTIVE))
        for index, slot in enumerate(self.slots):
            yield slot.param_index, (weights + 8 * index, grads + 8 * index, statuses + index)

    @property
    def statuses(self) -> bytes:
        return self._statuses.tobytes()

    def point_at(self, weights: Sequence[Any], grads: Sequence[Any]) -> None:
        cells, weight_row, grad_row = self._cells, self._rows[WEIGHT], self._rows[GRAD]
        dtypes = self.program.dtypes
        weight_size, grad_size = dtypes[WEIGHT].itemsize, dtypes[GRAD].itemsize
        self._statuses[:] = bytes([grad is not None for grad in grads])
        for index, grad in enumerate(grads):
            if grad is not None:
                cells[weight_row + index] = weights[index].data_ptr() // weight_size
                cells[grad_row + index] = grad.data_ptr() // grad_size

    def fill_table(self, weights: array, grads: array, statuses: bytes) -> None:
        """As `point_at`, with addresses that count elements."""
        weight_row, grad_row, count = self._rows[WEIGHT], self._rows[GRAD], len(statuses)
        self._cells[weight_row : weight_row + count] = weights
        self._cells[grad_row : grad_row + count] = grads
        self._statuses[:] = statuses

    def open(self, is_capturing: bool) -> object:
        self._staging = None if is_capturing else self._table.staging
        if is_capturing:
            # A graph gets a table of its own, which nothing rewrites.
            with cuda.outside_capture(self.device):
                cells = self._table.on_host[self._part].clone()
                table = memory.upload(cells, torch.int64, self.device)
                self._current = [[*map(cuda.recorded, stage)] for stage in self._bind(table)]
            return self._current, table, self._tiles, self._sums, self._sum_rows, self.vectors
        if not self._usual:
            self._usual = self._bind(self._table.on_device[self._part])
        self._current = self._usual
        self._table.will_read(self._part)
        return None

    def run(self, number: int) -> Tensor | None:
        if self._staging and self._staging.pending:  # all cohorts are open by now
            self._staging.flush()
        totals = self._sums.totals.get(number) if self._plan.is_sharded else None
        if totals is not None:  # an empty shard has no tile to overwrite the last exchange
            totals.fill_(no_terms(self.program.stages[number].is_max))
        for launch in self._current[number]:
            launch()
        for ref, terms in self._sums.terms[number].items():
            torch.sum(terms, 1, out=self.vectors[ref])
        return totals

    def _bind(self, table: Tensor) -> list[list[Launch]]:
        needs = [launch.kernel for stage in self._plan.by_stage for launch in stage]
        loaded = dict(zip(needs, loader.load(needs, self._label), strict=True))
        rows = {ref: table.data_ptr() + 8 * row for ref, row in self._rows.items()}

        def address(ref: Ref, launch: PlannedLaunch) -> int:
            is_written_as_sum = ref in self._sum_rows and ref in dict(launch.stage.outputs)
            if ref.role is Role.SUM or is_written_as_sum:
                return self._sum_rows[ref].data_ptr()
            return rows[ref] if ref in rows else self.vectors[ref].data_ptr()

        def bind(launch: PlannedLaunch) -> Launch:
            owners, cuts, is_threaded = self._tiles[launch.cuts]
            addresses = [owners.data_ptr(), cuts.data_ptr()]
            addresses += [address(ref, launch) for ref in (ACTIVE, GROUP, *launch.refs)]
            return loaded[launch.kernel].bind(addresses, len(owners), is_threaded)

        return [[*map(bind, stage)] for stage in self._plan.by_stage]


def _tiles_of(cuts: Sequence[Cut | None], device: torch.device) -> _Tiles:
    counts = [math.prod(cut.counts) if cut else 0 for cut in cuts]
    some = next(filter(None, cuts))
    firsts = accumulate(counts[:-1], initial=0)
    rows = [(cut or some).row(first) for cut, first in zip(cuts, firsts, strict=True)]
    # Only this grows with the elements, so the device makes it.
    tiles = sum(counts)
    owners = torch.repeat_interleave(memory.upload(counts, torch.int32, device), output_size=tiles)
    cost = sum(math.prod(cut.extents) for cut in cuts if cut) + TILE_COST * tiles
    return _Tiles(owners, memory.upload(rows, torch.int64, device), cost >= _THREADED_FROM)
