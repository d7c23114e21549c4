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
        self._is_remote = target.target_of(device := cohorts[0][0].device).kind != "cpu"
        if self._is_remote:
            self.on_device = torch.empty_like(self.on_host, device=device)
        # What the device has of each part, by its start, unless an upload has been cut off.
        self._sent: dict[int, bytes] = {}
        # The parts that have changed, each as its start and its new contents.
        self.due: dict[int, bytes] = {}
        # Views of the device's bytes, by the start and the length of an upload.
        self._targets: dict[tuple[int, int], torch.Tensor] = {}

    def will_read(self, part: slice) -> None:
        if self._is_remote and (data := self.cells[part].tobytes()) != self._sent.get(part.start):
            self._sent.pop(part.start, None)
            self.due[part.start] = data

    def send(self) -> None:
        """Only parts that meet go together: another stream may be using the one between them."""
        due, self.due = self.due, {}
        for start, data in due.items() if len(due) == 1 else _joined(due):
            if (view := self._targets.get((start, len(data)))) is None:
                view = self.on_device[start:].view(torch.uint8)[: len(data)].data
                self._targets[start, len(data)] = view
            staging.overwrite(view, data)
        self._sent.update(due)


def _joined(parts: dict[int, bytes]) -> list[tuple[int, bytes]]:
    runs: list[tuple[int, list[bytes]]] = []
    end = None
    for start, data in sorted(parts.items()):
        if start != end:
            runs.append((start, []))
        runs[-1][1].append(data)
        end = start + len(data) // 8
    return [(start, b"".join(pieces)) for start, pieces in runs]
