"""Now and then a call runs for real and is compared with the recording.

That covers what no guard can watch, such as a file, a clock or the state of a C extension.
"""

from collections.abc import Callable
from typing import Any

from .graph import Graph
from .inputs import Call
from .interception import intercepting
from .observation import Observation
from .recording import Recording, describe_difference
from .runs import Run
from .templates import Parts

_FIRST_GAP, _LONGEST_GAP = 8, 999


class Schedule:
    """Each gap is twice the last, until every thousandth call is an audit."""

    def __init__(self) -> None:
        self._gap = _FIRST_GAP
        # Since the last call that ran for real and was compared.
        self.replays = 0

    def is_due(self) -> bool:
        return self.replays >= self._gap

    def note_audit(self) -> None:
        self._gap, self.replays = min(2 * self._gap, _LONGEST_GAP), 0


def audit(
    function: Callable[..., Any], call: Call, given: Parts, observation: Observation, graph: Graph
) -> tuple[Any, str | None]:
    """Take a real step. Return its result, and how it has differed."""
    inputs, described = observation.inputs, observation.outcome
    run = Run(call, inputs, given, inputs.copies(given, observation.device))
    recording = Recording(expected=observation.signature)
    recording.mark_changing([*run.parts.tensors, *observation.gradients.fed_grads()])
    with graph.auditing(recording), intercepting(recording):
        result = run.start(function)
    result, stored_difference = run.conclude(result, described, observation.changed_inputs)
    found = recording.difference()
    return result, describe_difference(found) if found else stored_difference
