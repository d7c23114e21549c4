"""What a cohort asks of whatever runs its stages."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch.replication import shard_number
from compiled_optim.compiler.operands import GROUP, PARAM_INDEX, SHARD, Ref, Role

from .storage import memory
from .storage.slot import Slot


class Passes(ABC):
    """`vectors` holds what is shared by the slots, or has one value for each."""

    # How many of Inductor's kernels the step that is open runs.
    launches = 0

    def __init__(self, slots: Sequence[Slot], vectors: dict[Ref, Tensor]) -> None:
        self.slots, self.vectors = slots, vectors
        self.program, self.device = slots[0].program, slots[0].device

    @property
    @abstractmethod
    def statuses(self) -> bytes:
        """For each slot, 0 if it is idle."""

    @abstractmethod
    def follow_buffers(self) -> None:
        """The slots' state has other memory now."""

    @abstractmethod
    def point_at(self, weights: Sequence[Any], grads: Sequence[Any]) -> None:
        """Take readable weights and gradients, with None for idle slots."""

    @abstractmethod
    def open(self, is_capturing: bool) -> object:
        """Get ready to run, writing no weight and no state. Return what a graph must keep alive."""

    @abstractmethod
    def run(self, number: int) -> Tensor | None:
        """Run a stage. Return its sums over whole tensors, one row a sum and one column a slot.

        Later stages read those very totals. Only shards, which exchange them, can count on them.
        """

    def close(self) -> None:  # noqa: B027
        """Let go of the gradients."""


def allocate_vectors(slots: Sequence[Slot], hypers: Mapping[Ref, Tensor], groups: int) -> Any:
    """What a cohort's stages pass to each other, and the facts that they read of each slot."""
    program, device = slots[0].program, slots[0].device
    vectors: dict[Ref, Any] = dict(hypers)
    vectors[GROUP] = memory.upload([slot.group for slot in slots], torch.int64, device)
    for ref, dtype in program.dtypes.items():
        if ref == PARAM_INDEX:
            vectors[ref] = memory.upload([slot.param_index for slot in slots], dtype, device)
        elif ref == SHARD:
            numbers = [shard_number(slot.param) for slot in slots]
            vectors[ref] = memory.upload(numbers, dtype, device)
        elif ref.role is Role.SIZE:
            vectors[ref] = memory.upload([slot.size(ref.name) for slot in slots], dtype, device)
        elif ref.unit == "column" and ref.role is not Role.STATE:
            layouts = [memory.Layout.contiguous([math.prod(slot.folded[1:])]) for slot in slots]
            buffers = memory.allocate(layouts, dtype, device, as_views=True)
            for slot, buffer in zip(slots, buffers, strict=True):
                slot.buffers[ref] = buffer
        elif ref.role in (Role.VALUE, Role.NEXT_INPUT, Role.SHARED):
            length = {"tensor": len(slots), "group": groups, "all": 1}[ref.unit]
            vectors[ref] = torch.zeros(length, dtype=dtype, device=device)
    return vectors
