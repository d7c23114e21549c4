"""The memory in which kernels leave a cohort's sums, and the parts of those."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from compiled_optim.compiler.operands import Ref, Role

from .launches import LaunchPlan, values_in
from .storage import memory
from .storage.slot import Slot


class Sums:
    def __init__(self, slots: Sequence[Slot], plan: LaunchPlan, vectors: Mapping[Ref, Tensor]):
        program, device = slots[0].program, slots[0].device
        # For each slot, in elements as in the table of addresses.
        self.addresses: dict[Ref, list[int]] = {}
        # By stage: its sums over whole tensors, one a row; and each slot's term of a sum over
        # tensors, in the row of the total that it belongs to.
        self.totals: dict[int, Tensor] = {}
        self.terms: list[dict[Ref, Tensor]] = [{} for _ in program.stages]
        self._buffers: list[Tensor] = []

        def allocate(ref: Ref, dtype: torch.dtype, counts: Sequence[int]) -> None:
            counts = [memory.round_up(count, 4) for count in counts]  # for whole vectors
            self._buffers.append(torch.empty(sum(counts), dtype=dtype, device=device))
            self.addresses[ref] = _starts(self._buffers[-1], counts)

        for number, stage in enumerate(program.stages):
            if refs := stage.sums("tensor"):
                shape, dtype = (len(refs), sum(plan.parts_left)), program.dtypes[refs[0]]
                totals = torch.full(shape, no_terms(stage.is_max), dtype=dtype, device=device)
                self.totals[number] = totals
                for ref, row in zip(refs, totals, strict=True):
                    self.addresses[ref] = _starts(row, plan.parts_left)
            for ref, dtype in stage.outputs:
                if ref.role is Role.SUM and ref.unit == "column":  # shards exchange these
                    self.addresses[ref] = [_address(slot.buffers[ref]) for slot in slots]
                elif ref.role is Role.SUM and ref.unit != "tensor":
                    allocate(ref, dtype, [values_in(ref.unit, slot.folded) for slot in slots])
                elif ref.role is Role.SHARED:
                    terms = torch.zeros(len(vectors[ref]), len(slots), dtype=dtype, device=device)
                    rows = _starts(terms, [len(slots)] * len(terms))
                    self.terms[number][ref] = terms
                    self.addresses[ref] = [
                        rows[slot.group if ref.unit == "group" else 0] + index
                        for index, slot in enumerate(slots)
                    ]
        for ref, (total, counts) in plan.parts.items():
            allocate(ref, total.dtype, counts)
            places = zip(counts, self.addresses[ref], self.addresses[total.ref], strict=True)
            self.addresses[ref] = [own if count else last for count, own, last in places]


def no_terms(is_max: bool) -> float:
    return -math.inf if is_max else 0.0


def _starts(buffer: Tensor, counts: Sequence[int]) -> list[int]:
    return [*accumulate(counts[:-1], initial=_address(buffer))]


def _address(buffer: Tensor) -> int:
    return buffer.data_ptr() // buffer.itemsize
