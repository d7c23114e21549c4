"""Runs a cohort's stages as kernels that follow a table of addresses: a few launches a pass."""

from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch import cuda
from ..backends import target
from ..backends.source import ALIGNMENT
from ..compiler.operands import GRAD, WEIGHT, Ref
from ..storage import memory
from ..storage.slot import Slot
from .launches import Launches, work_of
from .partials import Partials
from .passes import Passes
from .tiles import ALIGNED, IDLE, MISALIGNED, Tiling

# Launches are kept for this many different sets of gradients.
_SETS_KEPT = 4


class CompiledPasses(Passes):
    def __init__(self, slots: Sequence[Slot], vectors: dict[Ref, Tensor], label: str) -> None:
        super().__init__(slots, vectors)
        self._label, kind = label, target.target_of(self.device).kind
        self._tiling = Tiling(slots, kind)
        self._low_bits = ALIGNMENT - 1 if kind == "cuda" else 0
        # Even lengths keep every row of a table aligned.
        width = memory.round_up(len(slots), 2)
        addressed = [ref for ref in self.program.dtypes if ref.is_addressed]
        self._rows = {ref: index * width for index, ref in enumerate(addressed)}
        self._cells = array("q", bytes(8 * width * len(addressed)))
        self._table = self._host_table = torch.frombuffer(self._cells, dtype=torch.int64)
        self._sent = b""
        if self.device.type != "cpu":
            self._table = torch.empty_like(self._host_table, device=self.device)
        self._statuses = array("B", bytes(len(slots)))
        self._kept: dict[bytes, Launches] = {}
        self._partials = Partials(slots, self._tiling)
        self.follow_buffers()

    def follow_buffers(self) -> None:
        self._odd_state = [False] * len(self.slots)
        for index, slot in enumerate(self.slots):
            for ref, buffer in slot.buffers.items():
                self._cells[self._rows[ref] + index] = buffer.data_ptr() // buffer.itemsize
                if ref.unit in ("element", "column") and buffer.data_ptr() & self._low_bits:
                    self._odd_state[index] = True

    def tracked_cells(self) -> Iterator[tuple[int, tuple[int, ...]]]:
        """For a `Tracker`, which then does the work of `point_at`."""
        cells, statuses = self._cells.buffer_info()[0], self._statuses.buffer_info()[0]
        for index, slot in enumerate(self.slots):
            weight, grad = (cells + 8 * (self._rows[ref] + index) for ref in (WEIGHT, GRAD))
            fields = weight, grad, statuses + index, self._low_bits, self._odd_state[index]
            yield slot.param_index, fields

    @property
    def statuses(self) -> bytes:
        return self._statuses.tobytes()

    def point_at(self, weights: Sequence[Any], grads: Sequence[Any]) -> None:
        cells, weight_row, grad_row = self._cells, self._rows[WEIGHT], self._rows[GRAD]
        for index, (weight, grad) in enumerate(zip(weights, grads, strict=True)):
            if grad is None:
                self._statuses[index] = IDLE
                continue
            at, grad_at = weight.data_ptr(), grad.data_ptr()
            cells[weight_row + index] = at // weight.itemsize
            cells[grad_row + index] = grad_at // grad.itemsize
            is_odd = (at | grad_at) & self._low_bits or self._odd_state[index]
            self._statuses[index] = MISALIGNED if is_odd else ALIGNED

    def open(self, is_capturing: bool) -> object:
        statuses = self.statuses
        if is_capturing:
            # A graph gets a table of its own, which nothing rewrites.
            with cuda.outside_capture(self.device):
                table = memory.upload(self._host_table.clone(), torch.int64, self.device)
                self._current = self._bind(statuses, table)
        else:
            if statuses not in self._kept:
                if len(self._kept) == _SETS_KEPT:
                    del self._kept[next(iter(self._kept))]
                self._kept[statuses] = self._bind(statuses, self._table)
            self._current = self._kept[statuses]
            if (
                self._table is not self._host_table
                and (cells := self._cells.tobytes()) != self._sent
            ):
                self._sent = b""
                memory.overwrite(self._table, self._host_table)
                self._sent = cells
        self.launches = self._current.count
        return self._current

    def run(self, number: int) -> Tensor | None:
        if takes_sums := number in self._partials.stages:
            self._partials.open(number)
        for launch in self._current.by_stage[number]:
            launch()
        return self._partials.add_up(number, self._statuses, self.vectors) if takes_sums else None

    def _bind(self, statuses: bytes, table: Tensor) -> Launches:
        work = work_of(self.slots, self._tiling, statuses)
        rows = dict(zip(self._rows, table.view(len(self._rows), -1), strict=True))
        return Launches(work, self._label, statuses, rows, self.vectors, self._partials)
