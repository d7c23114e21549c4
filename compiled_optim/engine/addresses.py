"""The table in which kernels look their tensors up. A device has one, so a step uploads once."""

import math
from array import array
from collections.abc import Sequence

import torch

from compiled_optim.compiler.operands import ACTIVE, Ref, Role
from compiled_optim.kernels import target

from .storage.slot import Slot
from .storage.staging import StagingBuffer


def rows_of(slots: Sequence[Slot]) -> dict[Ref, int]:
    """A cohort's part has a row of addresses for each operand, and then a byte for each status."""
    refs = [r for r in slots[0].program.dtypes if r.is_addressed and r.role is not Role.SUM]
    return {ref: index * len(slots) for index, ref in enumerate([*refs, ACTIVE])}


def length_of(slots: Sequence[Slot]) -> int:
    """The 64-bit cells in a cohort's part."""
    return rows_of(slots)[ACTIVE] + math.ceil(len(slots) / 8)


class AddressTable:
    def __init__(
        self, cohorts: Sequence[Sequence[Slot]], staging: StagingBuffer | None = None
    ) -> None:
        """A GPU's table lies at the end of `staging`, so that it goes with the groups' numbers."""
        # Each cohort's cells, by the index of its first parameter.
        self.parts: dict[int, slice] = {}
        end = 0
        for slots in cohorts:
            start, end = end, end + length_of(slots)
            self.parts[slots[0].param_index] = slice(start, end)
        self.cells = memoryview(array("q", [0]) * end)
        self.on_device = self.on_host = torch.frombuffer(self.cells, dtype=torch.int64)
        self.staging: StagingBuffer | None = None
        device = cohorts[0][0].device
        if target.target_of(device).kind != "cpu":
            self.staging = staging or StagingBuffer(torch.empty_like(self.on_host, device=device))
            self._offset = len(self.staging.memory) - self.on_host.nbytes
            self.on_device = self.staging.memory[self._offset :].view(torch.int64)
        # What has been staged of each part, by its start.
        self._staged: dict[int, bytes] = {}

    def will_read(self, part: slice) -> None:
        """Stage a cohort's part for a GPU, if it has changed."""
        if self.staging and (data := self.cells[part].tobytes()) != self._staged.get(part.start):
            self._staged.pop(part.start, None)  # in case of an interrupt
            self.staging.write(self._offset + 8 * part.start, data)
            self._staged[part.start] = data
