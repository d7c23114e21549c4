"""How much state ours would keep with fewer `state_bits`."""

import math

from torch.optim import Optimizer

from compiled_optim._torch.private import local_shard
from compiled_optim.core.rule_optimizer import RuleOptimizer
from compiled_optim.engine.arrangement import program_for

from .record import state_bytes

# A smaller part of the state is not worth other numbers.
SMALLEST_SAVING = 0.1


def narrower_state_bytes(optimizer: Optimizer, ours: RuleOptimizer) -> dict[int, int]:
    """By `state_bits`, for each width that takes clearly less than the wider one.

    `ours` takes the steps of `optimizer`, or is it.
    """
    now, usual = state_bytes(optimizer), _planned_bytes(ours, {})
    sizes: dict[int, int] = {}
    for bits in (16, 8):
        # What the rule does not keep, such as a wrapper's state, would stay.
        size = now - usual + _planned_bytes(ours, {"state_bits": bits})
        if size < (1 - SMALLEST_SAVING) * min([now, *sizes.values()]):
            sizes[bits] = size
    return sizes


def _planned_bytes(ours: RuleOptimizer, options: dict[str, int]) -> int:
    """Rules decide what is narrowed, so their programs are asked. Nothing is allocated."""
    engine, inputs = ours._engine_and_inputs()
    total = 0
    for group in inputs.groups:
        for param in filter(inputs.state.get, group["params"]):
            program = program_for(engine.algorithm, inputs, group | options, param, nonzero=True)
            # An option that is 0, such as a momentum, keeps no state.
            kept = tuple(str(key).removesuffix("_codes") for key in inputs.state[param])
            share = local_shard(param).numel() / max(param.numel(), 1)
            total += sum(
                int(share * math.prod(spec.shape_for(param.shape))) * spec.dtype.itemsize
                for key, spec in program.states.items()
                if key.startswith(kept)
            )
    return total
