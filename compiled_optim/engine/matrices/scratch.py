"""Which tensors make a batch, and the memory that all batches take turns with."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from compiled_optim.compiler.operands import Role
from compiled_optim.devices import kind_of
from compiled_optim.engine.storage.sharding import Sharding
from compiled_optim.engine.storage.slot import Slot

# Each replica holds a whole batch, so only this many are sure to get a part of a large one.
_MOST_SHARERS = 8


def batch_key(slot: Slot) -> tuple[Any, ...]:
    """What the tensors of a batch have in common. It is the same on all ranks."""
    reads_group = any(call.reads_group for call in slot.program.matrix_functions)
    layout = getattr(slot.param, "placements", slot.layout)
    return slot.param.shape, layout, slot.group if reads_group else None


def batch_length(slot: Slot, sharding: Sharding | None, process_group: Any) -> int:
    """How many tensors like this one make a batch. A function's memory grows with the state too."""
    param, program = slot.param, slot.program
    sizes = [math.prod(spec.shape) for spec in program.states.values() if spec.shape]
    length = max(kind_of(param.device).matrix_batch // max(param.numel(), *sizes, 1), 1)
    if sharding:
        return length * math.prod(map(sharding.mesh.size, sharding.split))
    return max(length, min(process_group.size(), _MOST_SHARERS)) if process_group else length


def share_scratch(cohorts: Sequence[Sequence[Slot]]) -> None:
    """Give each slot its place. Batches can share memory, as each runs from start to end."""
    users: dict[Any, list[Sequence[Slot]]] = {}
    for slots in cohorts:
        for ref in slots[0].program.refs(Role.MATRIX):
            users.setdefault((ref, slots[0].program.dtypes[ref], slots[0].device), []).append(slots)
    for (ref, dtype, device), batches in users.items():
        most = max(len(slots) * slots[0].numel for slots in batches)
        buffer = torch.zeros(max(most, 1), dtype=dtype, device=device)
        for slots in batches:
            rows = buffer[: len(slots) * slots[0].numel].view(len(slots), slots[0].numel)
            for slot, row in zip(slots, rows, strict=True):
                slot.buffers[ref] = row.as_strided(*slot.layout)
