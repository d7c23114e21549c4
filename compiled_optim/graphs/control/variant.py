"""A graphed function for one form of inputs, and one set of the values that it reads."""

from enum import IntEnum

from compiled_optim.graphs.capture.audit import AuditSchedule
from compiled_optim.graphs.capture.gradients import come_from_a_graph
from compiled_optim.graphs.capture.graph import Copying, Graph
from compiled_optim.graphs.engines import Engines
from compiled_optim.graphs.observing.observation import Observation
from compiled_optim.graphs.values import inputs
from compiled_optim.graphs.values.inputs import Call
from compiled_optim.graphs.values.templates import Parts
from compiled_optim.graphs.watching.places import Place


class Action(IntEnum):
    """What a variant would do with a call. Ranks take the lowest of theirs."""

    # It can never take a call again.
    DEAD = 0
    # It cannot take this call.
    MISMATCH = 1
    # Run the function without a graph.
    PLAIN = 2
    # Run it for real, watched or not, on the way to a capture.
    OBSERVE = 3
    WARM_UP = 4
    CAPTURE = 5
    # Run it for real, and compare that with the graph.
    AUDIT = 6
    REPLAY = 7


class Variant:
    """One observation of the function, and the graph that is or will be captured from it."""

    def __init__(self, observation: Observation, calls: int, reason: str) -> None:
        self.observation = observation
        # The real calls so far, and why no other variant would do.
        self.calls = calls
        self.reason = reason
        # Whether the observed call had the dense copies that a graph has.
        self.is_confirmed = False
        # Whether its compiled code has run, or it has none that a capture would hold.
        self.is_compiled = True
        self.has_backend = True
        self.was_captured = False
        self.graph: Graph | None = None
        self.engines: Engines | None = None
        self.audits = AuditSchedule()
        self.copying = Copying()
        # How captures in a row have differed from the call before them.
        self.differences: list[str] = []
        self._moves_of_gradients = 0

    def match(self, call: Call) -> Parts | None:
        """The call's inputs, if all is as it was in the observed call."""
        observation = self.observation
        parts = observation.inputs.match(call)
        is_same = (
            parts is not None
            and observation.guards.hold()
            and observation.settings.check()
            and observation.gradients.applies()
            and observation.static_tensors.applies()
            and observation.outcome.can_count(parts)
        )
        return parts if is_same else None

    def action(self, parts: Parts, warmup: int) -> Action:
        """What to do with a call that matches. A graph that has gone stale is dropped."""
        observation = self.observation
        if not observation.static_tensors.is_intact():
            return Action.DEAD
        if not self.has_backend:
            return Action.PLAIN
        if observation.fallback_reasons:
            return Action.OBSERVE
        if observation.static_tensors.overlaps(parts.tensors, observation.changed_inputs):
            return Action.MISMATCH
        if self.graph is not None and self._graph_suits(self.graph):
            assert self.engines is not None
            if not self.engines.can_replay():
                return Action.PLAIN
            return Action.AUDIT if self.audits.is_due() else Action.REPLAY
        if not self.is_confirmed:
            return Action.WARM_UP if self.calls + 1 < warmup else Action.OBSERVE
        if self.calls < warmup or not self.is_compiled:
            return Action.WARM_UP
        self.engines = Engines(observation.steps)
        return Action.CAPTURE if self.engines.can_replay() else Action.PLAIN

    def adopt(self, observation: Observation, is_confirmed: bool, has_backend: bool) -> None:
        """Go by a watched call from now on."""
        self.observation = observation
        self.is_confirmed = is_confirmed
        self.has_backend = has_backend
        self.calls += 1

    def await_compilation(self) -> None:
        """Its compiled code has only run eagerly, so it must warm up before a capture."""
        self.is_compiled = False

    def note_warm_up(self) -> None:
        self.is_compiled = True
        self.calls += 1

    def restart_warm_up(self) -> None:
        """Count only the last call."""
        self.calls = 1

    def begin_capture(self) -> None:
        self.was_captured = True
        self.graph = None

    def end_capture(self, graph: Graph) -> None:
        """Keep the graph, unless the captured call has differed from the observed one."""
        if graph.difference is None:
            self.graph = graph
            self.audits = AuditSchedule()
            self.differences = []
        else:
            self.differences.append(graph.difference)
            self.is_confirmed = False

    def take_lasting_difference(self) -> str | None:
        """How the last capture has differed, if the one before it has differed too."""
        return self.differences.pop() if len(self.differences) > 1 else None

    def stop_copying_input_grads(self) -> None:
        if self.graph is not None and self.graph.input_grads.copies:
            self.copying.input_grads = False
            self.drop_graph("it can now take its gradients from another graph")

    def drop_graph(self, reason: str) -> None:
        if self.graph is not None:
            self.graph = None
            self.engines = None
            self.reason = reason

    def is_dead(self) -> bool:
        """Whether it can never suit a call again. A graph that is stale is dropped."""
        if self.graph is not None and not self.graph.engines_are_intact():
            self._start_over()
        return not self.observation.static_tensors.is_intact()

    def difference(self, call: Call) -> tuple[str, bool]:
        """Why it does not suit a call, and whether the function has brought that about itself."""
        observation = self.observation
        if changed := observation.guards.changed():
            return _advice(changed[0]), all(place.is_written for place in changed)
        if (found := observation.inputs.difference(call)) is not None:
            return found
        if not observation.settings.check():
            return (
                f"a global setting keeps changing: {observation.settings.reason().strip()}",
                False,
            )
        if not observation.static_tensors.applies():
            return "which tensors require a gradient or have hooks keeps changing", False
        if not observation.static_tensors.is_intact():
            return "its weights or buffers keep moving", False
        if not observation.gradients.applies():
            return "which weights have a `grad` keeps changing", True
        return "another rank's call, or the memory that its arguments share, keeps changing", False

    def _graph_suits(self, graph: Graph) -> bool:
        if not graph.engines_are_intact():
            self._start_over()
        elif not graph.input_grads.suit():
            # Gradients that another graph leaves stay in one place, unless there are several.
            from_graph = come_from_a_graph(self.observation.gradients.read_grads())
            if from_graph:
                self._moves_of_gradients += 1
            self.copying.input_grads = not from_graph or self._moves_of_gradients > 2
            self.drop_graph("the gradients that it is given have moved")
        elif graph.output_grads.are_kept():
            self.copying.output_grads = True
            self.drop_graph("the caller keeps gradients, and so gets copies from now on")
        return self.graph is not None

    def _start_over(self) -> None:
        self.drop_graph("an optimizer's options or state have changed")
        self.calls = 0
        self.is_confirmed = False


def _advice(place: Place) -> str:
    if place.is_written:
        return inputs.changes_itself(place)
    if ".param_groups" in place.name:
        return (
            f"`{place.name}` keeps changing. Use compiled_optim.convert(optimizer), whose numbers "
            "a graph follows if the function does not read them, or make it a tensor on the device"
        )
    return (
        f"`{place.name}` keeps changing. Pass it to the function as a tensor, as in "
        "update(batch, torch.tensor(value)), or keep one tensor on the device and change it in "
        "place with fill_() or copy_()"
    )
