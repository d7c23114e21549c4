"""How much state ours would keep with fewer `state_bits`."""

from typing import Any

from torch import nn

from compiled_optim.profiler.scratch import Blueprint
from compiled_optim.profiler.snapshot import state_bytes

# A smaller part of the state is not worth other numbers.
SMALLEST_SAVING = 0.1


def narrower_state_bytes(blueprint: Blueprint) -> dict[int, int]:
    """By `state_bits`, for each width that takes clearly less than the wider one."""
    now = blueprint.snapshot.state_bytes
    # What one of ours keeps beyond the blueprint, such as a wrapper's state, would stay.
    rest = now - _state_bytes(blueprint) if blueprint.equivalent.is_same else 0
    sizes: dict[int, int] = {}
    for bits in (16, 8):
        size = rest + _state_bytes(blueprint, state_bits=bits)
        if size < (1 - SMALLEST_SAVING) * min(sizes.values(), default=now):
            sizes[bits] = size
    return sizes


def _state_bytes(blueprint: Blueprint, **extras: Any) -> int:
    """The engine lays the state out itself, on tensors that have no memory."""
    params = [nn.Parameter(spec) for spec in blueprint.snapshot.specs]
    optimizer = blueprint.ours(params, compile=False, **extras)
    optimizer._fill_state()
    return state_bytes(optimizer)
