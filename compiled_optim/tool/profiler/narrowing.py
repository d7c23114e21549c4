"""How much state ours would keep with fewer `state_bits`."""

import math

from torch.optim import Optimizer

from compiled_optim._torch.private import local_shard
from compiled_optim.core.rule_optimizer import RuleOptimizer
from compiled_optim.engine.arrangement import program_for

from .measurements import state_bytes

# Narrower state changes the results, which is not worth it for a smaller share of the state.
SMALLEST_SAVING = 0.1


def narrower_state_bytes(optimizer: Optimizer, ours: RuleOptimizer) -> dict[int, int]:
    """The size of the state for each `state_bits` that takes clearly less than the next wider one.

    `ours` is the delegate of `optimizer`, or `optimizer` itself if that is one of ours.
    """
    now = state_bytes(optimizer)
    # State that the rule does not keep, such as a wrapper's, stays as it is.
    unaffected = now - _planned_bytes(ours, {})
    sizes: dict[int, int] = {}
    for bits in (16, 8):
        size = unaffected + _planned_bytes(ours, {"state_bits": bits})
        if size < (1 - SMALLEST_SAVING) * min([now, *sizes.values()]):
            sizes[bits] = size
    return sizes


def _planned_bytes(ours: RuleOptimizer, options: dict[str, int]) -> int:
    """The bytes of state that the traced rule would keep under `options`. Nothing is allocated."""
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
