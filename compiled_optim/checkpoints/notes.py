"""What a checkpoint says beside its keys.

torch.distributed.checkpoint demands of a checkpoint every key that the optimizer has, so these are
attributes of the saved state, as `_metadata` is of a module's. A load does without them if it must.
"""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from compiled_optim.engine.arrangement import program_for
from compiled_optim.engine.engine import Engine
from compiled_optim.engine.inputs import StepInputs
from compiled_optim.engine.storage import histories
from compiled_optim.engine.storage.coded import specs_as_found
from compiled_optim.engine.storage.slot import can_be_trained

# The histories of weights that are rounded at random, by their places.
HISTORIES = "rounding_histories"
# The keys of entries that have nothing of the rule's yet. They are a wrapper's or the user's.
OTHER_KEYS = "other_keys"


def with_notes(engine: Engine, inputs: StepInputs, state: dict[Any, Any]) -> dict[Any, Any]:
    notes = {HISTORIES: histories.read(inputs.params()), OTHER_KEYS: _other_keys(engine, inputs)}
    if not any(notes.values()):
        return state
    noted = OrderedDict(state)
    vars(noted).update(notes)
    return noted


def restore_histories(inputs: StepInputs, state: Mapping[Any, Any] | None) -> None:
    histories.write(inputs.params(), getattr(state, HISTORIES, {}))


def _other_keys(engine: Engine, inputs: StepInputs) -> list[str]:
    found: set[str] = set()
    for group in inputs.groups:
        params = filter(inputs.state.get, group["params"])
        # One parameter stands for all whose entries have the same keys.
        for param in {tuple(inputs.state[p]): p for p in params}.values():
            if can_be_trained(param):
                program = program_for(engine.algorithm, inputs, group, param, nonzero=True)
                entry = inputs.state[param]
                if program.states and specs_as_found(entry, program).keys().isdisjoint(entry):
                    found.update(key for key in entry if isinstance(key, str))
    return sorted(found)
