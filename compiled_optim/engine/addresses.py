"""The table in which kernels look their tensors up. A device has one, so a step uploads once."""

from array import array
from collections.abc import Sequence
from itertools import accumulate

import torch

from compiled_optim.compiler.operands import ACTIVE, Ref, Role
from compiled_optim.kernels import target

from .storage.slot import Slot
from .storage.staging import Mailbox


def rows_of(slots: Sequence[Slot]) -> dict[Ref, int]:
    """A cohort's part has a row of addresses for each operand, and then a byte for each status."""
    refs = [r for r in slots[0].program.dtypes if r.is_addressed and r.role is not Role.SUM]
    return {ref: index * len(slots) for index, ref in enumerate([*refs, ACTIVE])}


def length_of(slots: Sequence[Slot]) -> int:
    """The 64-bit cells in a cohort's part."""
    return rows_of(slots)[ACTIVE] + -(-len(slots) // 8)


class AddressTable:
    def __init__(self, cohorts: Sequence[Sequence[Slot]], mailbox: Mailbox | None = None) -> None:
        """A GPU's table lies at the end of `mailbox`, so that it goes with the groups' numbers."""
        ends = [*accumulate(map(length_of, cohorts))]
        # By the index of a cohort's first parameter.
        firsts = (slots[0].param_index for slots in cohorts)
        self.parts = dict(zip(firsts, map(slice, [0, *ends], ends), strict=False))
        self.cells = memoryview(array("q", [0]) * ends[-1])
        self.on_device = self.on_host = torch.frombuffer(self.cells, dtype=torch.int64)
        self.mailbox: Mailbox | None = None
        if target.target_of(device := cohorts[0][0].device).kind != "cpu":
            self.mailbox = mailbox or Mailbox(torch.empty_like(self.on_host, device=device))
            self._offset = len(self.mailbox.memory) - self.on_host.nbytes
            self.on_device = self.mailbox.memory[self._offset :].view(torch.int64)
        # What the mailbox has been given of each part, by its start.
        self._posted: dict[int, bytes] = {}

    def will_read(self, part: slice) -> None:
        if self.mailbox and (data := self.cells[part].tobytes()) != self._posted.get(part.start):
            self._posted.pop(part.start, None)  # in case of an interrupt
            self.mailbox.due[self._offset + 8 * part.start] = self._posted[part.start] = data
