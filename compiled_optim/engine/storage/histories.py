"""Keeps each weight's `noise.History` on the parameter, where it outlives optimizers and state.

It is an attribute, since `torch.utils.swap_tensors` refuses a tensor that has a weak reference.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from compiled_optim.compiler.noise import HISTORY_KEYS
from compiled_optim.compiler.operands import Ref, Role

from . import memory
from .slot import Slot

_ATTRIBUTE = "_rounding_history"
_REFS = [Ref(Role.STATE, key) for key in HISTORY_KEYS]


def attach(slots: Sequence[Slot]) -> None:
    """Give the slots of one cohort their histories, if its program rounds weights at random."""
    if _REFS[0] not in slots[0].program.dtypes:
        return
    device = slots[0].device
    lacking = [slot for slot in slots if getattr(_history_of(slot.param), "device", None) != device]
    layouts = [memory.Layout.contiguous([len(_REFS)])] * len(lacking)
    for slot, buffer in zip(lacking, memory.allocate(layouts, torch.int32, device), strict=True):
        if (old := _history_of(slot.param)) is not None:
            buffer.copy_(old)
        setattr(slot.param, _ATTRIBUTE, buffer)
    for slot in slots:
        slot.buffers.update(zip(_REFS, getattr(slot.param, _ATTRIBUTE), strict=True))


def read(params: Sequence[Tensor]) -> dict[int, list[int]]:
    """The histories of those that have one, by their places."""
    found = {place: _history_of(param) for place, param in enumerate(params)}
    return {place: history.tolist() for place, history in found.items() if history is not None}


def write(params: Sequence[Tensor], saved: dict[int, list[int]]) -> None:
    """Put back what `read` gave, in the memory that graphs know. The others start over."""
    for place, param in enumerate(params):
        history = _history_of(param)
        if place not in saved:
            if history is not None:
                history.zero_()
            continue
        values = torch.tensor(saved[place], dtype=torch.int32, device="cpu")
        if history is None:
            setattr(param, _ATTRIBUTE, values)
        else:
            history.copy_(values)


def _history_of(param: Tensor) -> Tensor | None:
    return getattr(param, _ATTRIBUTE, None)
