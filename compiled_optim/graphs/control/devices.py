"""Finds the device to which a first call's arguments should move, before any call has shown it.

A wrong answer cannot pass unseen: torch refuses tensors on two devices, and the call then shows
the right one.
"""

import gc
from collections import deque
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from compiled_optim.graphs.watching.places import is_a, is_plain

_MOST_OBJECTS = 20_000


def likely_device(function: Any, arguments: Any, tensors: list[Tensor]) -> torch.device:
    """That of an argument on an accelerator, or else of the nearest weight that it can reach."""
    for tensor in tensors:
        if not (tensor.is_cpu or tensor.is_meta):
            return tensor.device
    found = torch.device("cpu")
    if not torch.cuda.is_initialized():
        return found
    pending = deque([function, arguments])
    seen: set[int] = set()
    while pending and len(seen) < _MOST_OBJECTS:
        value = pending.popleft()
        if id(value) in seen or is_plain(value) or is_a(value, (type, ModuleType)):
            continue
        seen.add(id(value))
        if is_a(value, nn.Parameter):
            return found if value.is_cpu else value.device  # type: ignore[no-any-return]
        if not is_a(value, Tensor):
            pending += _neighbours(value)[:_MOST_OBJECTS]
        elif value.is_cuda and found.type == "cpu":
            found = value.device
    return found


def _neighbours(value: Any) -> list[Any]:
    if type(value) is not FunctionType:
        return gc.get_referents(value)
    named = [value.__globals__.get(name) for name in value.__code__.co_names]
    cells = value.__closure__ or ()
    return [*cells, *named, value.__defaults__, vars(value)]
