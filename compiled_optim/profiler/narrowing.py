"""How much state ours would keep with fewer `state_bits`."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from compiled_optim.bench.timing import time_once
from compiled_optim.profiler.scratch import Blueprint, Scratch
from compiled_optim.profiler.snapshot import state_bytes

# A smaller part of the state is not worth other numbers.
SMALLEST_SAVING = 0.1


def narrower_state_bytes(blueprint: Blueprint) -> dict[int, int]:
    """By `state_bits`, for each width that takes clearly less than the wider one."""
    now, usual = blueprint.snapshot.state_bytes, _state_bytes(blueprint)
    # What one of ours keeps beyond the blueprint, such as a wrapper's state, would stay.
    rest = now - usual if blueprint.equivalent.is_same else 0
    sizes: dict[int, int] = {}
    for bits in (16, 8):
        size = rest + _state_bytes(blueprint, state_bits=bits)
        if size < (1 - SMALLEST_SAVING) * min(now, rest + usual, *sizes.values()):
            sizes[bits] = size
    return sizes


def _state_bytes(blueprint: Blueprint, **extras: Any) -> int:
    """What a real step leaves, since rules decide what is narrowed. One tensor at a time fits."""
    total = 0
    for first, *others in _alike_tensors(blueprint):
        scratch = Scratch(first)
        optimizer = first.ours(scratch.workload.parameters(), compile=False, **extras)
        time_once(scratch.contender(optimizer), scratch.device)
        total += (1 + len(others)) * state_bytes(optimizer)
    return total


def _alike_tensors(blueprint: Blueprint) -> list[list[Blueprint]]:
    """A blueprint for each tensor, listed together where group, shape and dtype are the same."""
    whole, kinds = blueprint.snapshot, defaultdict(list)
    for place, (group, spec) in enumerate((g, spec) for g in whole.groups for spec in g.specs):
        sparse = {0: whole.sparse_gradients[place]} if place in whole.sparse_gradients else {}
        alone = replace(whole, groups=[replace(group, specs=[spec])], sparse_gradients=sparse)
        kinds[id(group), spec.shape, spec.dtype].append(replace(blueprint, snapshot=alone))
    return list(kinds.values())
