"""Now and then a call runs for real and is compared with the recording.

That covers what no guard can watch, such as a file, a clock or the state of a C extension.
"""

from collections.abc import Callable
from typing import Any

from compiled_optim.graphs.observing.observation import Observation
from compiled_optim.graphs.operations.interception import intercepting
from compiled_optim.graphs.operations.recording import Recording
from compiled_optim.graphs.operations.signature import describe_difference
from compiled_optim.graphs.values.inputs import Call
from compiled_optim.graphs.values.invocation import Invocation
from compiled_optim.graphs.values.templates import Parts

from .graph import Graph

# The number of replays between two audits.
_FIRST_GAP = 8
_LONGEST_GAP = 999


class AuditSchedule:
    """Each gap is twice the last, until every thousandth call is an audit."""

    def __init__(self) -> None:
        self._gap = _FIRST_GAP
        # Since the last call that ran for real and was compared.
        self.replays = 0

    def is_due(self) -> bool:
        return self.replays >= self._gap

    def note_audit(self) -> None:
        self._gap = min(2 * self._gap, _LONGEST_GAP)
        self.replays = 0


def audit(
    function: Callable[..., Any],
    call: Call,
    originals: Parts,
    observation: Observation,
    graph: Graph,
) -> tuple[Any, str | None]:
    """Take a real step. Return its result, and how it has differed."""
    inputs = observation.inputs
    invocation = Invocation(call, inputs, originals, inputs.copies(originals, observation.device))
    recording = Recording(expected=observation.signature)
    recording.mark_changing([*invocation.parts.tensors, *observation.gradients.read_grads()])
    with graph.auditing(recording), intercepting(recording):
        result = invocation.start(function)
    result, stored_difference = invocation.conclude(
        result, observation.outcome, observation.changed_inputs
    )
    found = recording.difference()
    return result, describe_difference(found) if found else stored_difference
