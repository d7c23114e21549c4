"""The partial sums that tiles leave, and their totals by tensor, added in a fixed order."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends.source import ALIGNMENT
from ..compiler.operands import Ref
from ..storage import memory
from ..storage.slot import Slot
from .tiles import Family, Tiling


class Late(NamedTuple):
    """A place in memory that is new in every step: `offset` bytes into `Partials.late[ref]`."""

    ref: Ref
    offset: int


class Partials:
    def __init__(self, slots: Sequence[Slot], tiling: Tiling) -> None:
        self._program, self._device = slots[0].program, slots[0].device
        self._families, self._count = tiling.families, len(slots)
        # An even length keeps every row of the totals aligned.
        self._width = memory.round_up(len(slots), 2)
        self._refs = [
            (stage.sums("tensor"), stage.sums("column")) for stage in self._program.stages
        ]
        self.stages = {number for number, refs in enumerate(self._refs) if refs != ([], [])}
        self.late: dict[Ref, Tensor] = {}

        places = max(tiling.places, 2)
        firsts = [family.first + at for family in self._families for at in family.bounds[:-1]]
        firsts += [places] * (self._width - len(firsts))
        self._tensor_parts: dict[int, tuple[Tensor, Tensor]] = {}
        self._rows: dict[Ref, tuple[int, Tensor]] = {}
        for number, (refs, _) in enumerate(self._refs):
            if refs:
                shape, empty = (len(refs), places), self._reduction(number)[1]
                parts = torch.full(shape, empty, dtype=torch.float64, device=self._device)
                offsets = [row * places + first for row in range(len(refs)) for first in firsts]
                self._tensor_parts[number] = parts, self._upload([*offsets, parts.numel()])
                self._rows.update(zip(refs, enumerate(parts), strict=True))

        self._column_parts: dict[range, tuple[int, Tensor]] = {}
        self._column_length = 0
        for family in self._families if self._program.form.columns else ():
            self._column_parts[family.members] = self._column_length, self._upload(family.bounds)
            length = family.bounds[-1] * math.prod(family.row)
            self._column_length += memory.round_up(length, ALIGNMENT)

    def address(self, ref: Ref, family: Family) -> int | Late:
        """Where the family's tiles leave their parts."""
        if ref.unit == "tensor":
            return self._rows[ref][1].data_ptr() + family.first * torch.float64.itemsize
        return Late(ref, self._column_parts[family.members][0] * self._program.dtypes[ref].itemsize)

    def totals_address(self, ref: Ref) -> Late:
        return Late(ref, self._rows[ref][0] * self._width * torch.float64.itemsize)

    def open(self, number: int) -> None:
        tensor_sums, column_sums = self._refs[number]
        for ref in tensor_sums:  # the new totals then tend to get the same address
            self.late.pop(ref, None)
        for ref in column_sums:
            # These are a sixteenth of the weights, so their memory is only borrowed.
            dtype = self._program.dtypes[ref]
            self.late[ref] = torch.empty(self._column_length, dtype=dtype, device=self._device)

    def add_up(
        self, number: int, statuses: Sequence[int], vectors: Mapping[Ref, Any]
    ) -> Tensor | None:
        """Put a stage's column totals in `vectors`, and return those over whole tensors."""
        tensor_sums, column_sums = self._refs[number]
        for ref in column_sums:
            parts = self.late.pop(ref)
            for family in self._families:
                if family.bounds[-1] and any(statuses[index] for index in family.members):
                    self._add_columns(number, parts, family, vectors[ref][family.members.start])
        if not tensor_sums:
            return None
        parts, offsets = self._tensor_parts[number]
        if self._count == 1:
            total = self._reduction(number)[0](parts, 1, keepdim=True)
            totals = total.expand(-1, self._width).contiguous()
        else:
            totals = self._reduce_segments(number, parts.view(-1), offsets)
        self.late.update(dict.fromkeys(tensor_sums, totals))
        return totals.view(-1, self._width)

    def _add_columns(self, number: int, parts: Tensor, family: Family, totals: Tensor) -> None:
        (start, bounds), length = self._column_parts[family.members], math.prod(family.row)
        own = parts[start : start + family.bounds[-1] * length].view(-1, length)
        if len(family.members) == 1:
            self._reduction(number)[0](own, 0, keepdim=True, out=totals)
        else:
            totals.copy_(self._reduce_segments(number, own, bounds))

    def _reduction(self, number: int) -> tuple[Any, float]:
        """A stage's reduction, and its result for no terms."""
        return (torch.amax, -math.inf) if self._program.stages[number].is_max else (torch.sum, 0.0)

    def _reduce_segments(self, number: int, parts: Tensor, offsets: Tensor) -> Tensor:
        kind = "max" if self._program.stages[number].is_max else "sum"
        return torch.segment_reduce(parts, kind, offsets=offsets, unsafe=True)

    def _upload(self, numbers: list[int]) -> Tensor:
        return memory.upload(numbers, torch.int64, self._device)
