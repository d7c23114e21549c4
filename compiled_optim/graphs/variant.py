"""A graphed function for one form of inputs, and one set of the values that it reads."""

from enum import IntEnum

from . import inputs
from .audit import Schedule
from .engines import Engines
from .graph import Copying, Graph
from .inputs import Call
from .observation import Observation
from .templates import Parts
from .watching.places import Place


class Stage(IntEnum):
    """What a variant would do with a call. Ranks take the lowest of theirs."""

    DEAD = 0
    UNSUITED = 1
    PLAIN = 2
    OBSERVE = 3
    WARM = 4
    CAPTURE = 5
    AUDIT = 6
    REPLAY = 7


class Variant:
    def __init__(self, observation: Observation, calls: int, reason: str) -> None:
        self.observation = observation
        # The real calls so far, and why no other variant would do.
        self.calls, self.reason = calls, reason
        # Whether the observed call had the dense copies that a graph has.
        self.is_confirmed = False
        # Whether its compiled code has run, or it has none that a capture would hold.
        self.is_compiled = True
        self.has_recorder = True
        self.was_captured = False
        self.graph: Graph | None = None
        self.engines: Engines | None = None
        self.audits = Schedule()
        self.copying = Copying()
        # How captures in a row have differed from the call before them.
        self.differences: list[str] = []
        self._moves_of_gradients = 0

    def match(self, call: Call) -> Parts | None:
        """The call's inputs, if all is as it was in the observed call."""
        seen = self.observation
        parts = seen.inputs.match(call)
        is_same = (
            parts is not None
            and seen.guards.hold()
            and seen.settings.check()
            and seen.gradients.applies()
            and seen.footprint.applies()
            and seen.outcome.can_count(parts)
        )
        return parts if is_same else None

    def stage(self, parts: Parts, warmup: int) -> Stage:
        seen = self.observation
        if not seen.footprint.is_intact():
            return Stage.DEAD
        if not self.has_recorder:
            return Stage.PLAIN
        if seen.causes:
            return Stage.OBSERVE
        if seen.footprint.overlaps(parts.tensors, seen.changed_inputs):
            return Stage.UNSUITED
        if self.graph is not None and self._graph_suits(self.graph):
            assert self.engines is not None
            if not self.engines.can_replay():
                return Stage.PLAIN
            return Stage.AUDIT if self.audits.is_due() else Stage.REPLAY
        if not self.is_confirmed:
            return Stage.WARM if self.calls + 1 < warmup else Stage.OBSERVE
        if self.calls < warmup or not self.is_compiled:
            return Stage.WARM
        self.engines = Engines(seen.steps)
        return Stage.CAPTURE if self.engines.can_replay() else Stage.PLAIN

    def drop_graph(self, reason: str) -> None:
        if self.graph is not None:
            self.graph, self.engines, self.reason = None, None, reason

    def is_dead(self) -> bool:
        """Whether it can never suit a call again. A graph that is stale is dropped."""
        if self.graph is not None and not self.graph.engines_are_intact():
            self._start_over()
        return not self.observation.footprint.is_intact()

    def difference(self, call: Call) -> tuple[str, bool]:
        """Why it does not suit a call, and whether the function has brought that about itself."""
        seen = self.observation
        if changed := seen.guards.changed():
            return _advice(changed[0]), all(place.is_written for place in changed)
        if (found := seen.inputs.difference(call)) is not None:
            return found
        if not seen.settings.check():
            return f"a global setting keeps changing: {seen.settings.reason().strip()}", False
        if not seen.footprint.applies():
            return "which tensors require a gradient or have hooks keeps changing", False
        if not seen.footprint.is_intact():
            return "its weights or buffers keep moving", False
        if not seen.gradients.applies():
            return "which weights have a `grad` keeps changing", True
        return "another rank's call, or the memory that its arguments share, keeps changing", False

    def _graph_suits(self, graph: Graph) -> bool:
        if not graph.engines_are_intact():
            self._start_over()
        elif not graph.fed.suit():
            # Gradients that another graph leaves stay in one place, unless there are several.
            self._moves_of_gradients += (
                from_graph := self.observation.gradients.is_fed_by_a_graph()
            )
            self.copying.fed = not from_graph or self._moves_of_gradients > 2
            self.drop_graph("the gradients that it is given have moved")
        elif graph.left.are_kept():
            self.copying.left = True
            self.drop_graph("the caller keeps gradients, and so gets copies from now on")
        return self.graph is not None

    def _start_over(self) -> None:
        self.drop_graph("an optimizer's options or state have changed")
        self.calls, self.is_confirmed = 0, False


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
