"""Saves the count behind random rounding, for rules that keep no count of their own.

torch.distributed.checkpoint demands of a checkpoint every key that the optimizer has, so the count
is no key. It is an attribute of the saved state, as `_metadata` is of a module's.
"""

from collections import OrderedDict
from typing import Any

from ..compiler.precision import ROUNDING_STEP
from ..runtime.engine import Engine


def with_count(engine: Engine, state: dict[Any, Any]) -> dict[Any, Any]:
    if ROUNDING_STEP not in engine.carried:
        return state
    marked = OrderedDict(state)
    setattr(marked, ROUNDING_STEP, int(engine.carried[ROUNDING_STEP]))
    return marked


def restore(engine: Engine, state: Any) -> None:
    """Where it was lost, the count goes on: starting over at each load would repeat the noise."""
    if isinstance(count := getattr(state, ROUNDING_STEP, None), int):
        engine.carry(ROUNDING_STEP).fill_(count)
