"""The table in which kernels look their tensors up. A device has one, so a step uploads once."""

from array import array
from collections.abc import Sequence
from itertools import accumulate

import torch

from ..backends import target
from ..compiler.operands import ACTIVE, Ref, Role
from ..storage import staging
from ..storage.slot import Slot


def rows_of(slots: Sequence[Slot]) -> dict[Ref, int]:
    """A cohort's part has a row of addresses for each operand, and then a byte for each status."""
    refs = [r for r in slots[0].program.dtypes if r.is_addressed and r.role is not Role.SUM]
    return {ref: index * len(slots) for index, ref in enumerate([*refs, ACTIVE])}


class AddressTable:
    def __init__(self, cohorts: Sequence[Sequence[Slot]]) -> None:
        ends = [*accumulate(rows_of(slots)[ACTIVE] + -(-len(slots) // 8) for slots in cohorts)]
        # By the index of a cohort's first parameter.
        firsts = (slots[0].param_index for slots in cohorts)
        self.parts = dict(zip(firsts, map(slice, [0, *ends], ends), strict=False))
        self.cells = memoryview(array("q", [0]) * ends[-1])
        self.on_device = self.on_host = torch.frombuffer(self.cells, dtype=torch.int64)
        is_remote = target.target_of(device := cohorts[0][0].device).kind != "cpu"
        if is_remote:
            self.on_device = torch.empty_like(self.on_host, device=device)
        self._sent, self.due = memoryview(array("q", [-1]) * ends[-1] * is_remote), list[slice]()
        self._whole, self._bytes = slice(0, ends[-1]), self.on_device.view(torch.uint8)

    def will_read(self, part: slice) -> None:
        """Only parts that meet go together: another stream may be using the one between them."""
        if self._sent and self.cells[part].tobytes() != self._sent[part].tobytes():
            self._sent[part.stop - 1] = -1  # which no statuses are, in case the upload is cut off
            follows = self.due and self.due[-1].stop == part.start
            self.due.append(slice(self.due.pop().start, part.stop) if follows else part)

    def send(self) -> None:
        due, self.due = self.due, []
        for part in due:
            cells, target = self.cells[part], self._bytes
            if part != self._whole:
                target = target[8 * part.start : 8 * part.stop]
            staging.overwrite(target, cells.tobytes())
            self._sent[part] = cells
