"""The variants that are kept of one function, and which of them suits a call on every rank."""

from typing import NamedTuple

from compiled_optim._torch import parallel
from compiled_optim.graphs.capture.graph import Graph
from compiled_optim.graphs.options import Options
from compiled_optim.graphs.values.inputs import Call
from compiled_optim.graphs.values.templates import Parts

from .ranks import Peers
from .variant import Action, Variant

# Each graph keeps its own activations and gradients, so only a few are remembered.
_KEPT_GRAPHS = 4
_KEPT_VARIANTS = 8


class Choice(NamedTuple):
    action: Action
    variant: Variant | None = None
    parts: Parts | None = None


_NO_VARIANT = Choice(Action.MISMATCH)


class Variants:
    def __init__(self, options: Options) -> None:
        self._options = options
        # Every rank lists the same variants in the same order, the last used first.
        self.all: list[Variant] = []
        self.peers = Peers([], [], None)
        # The real calls that the next capture needs.
        self.warmup = options.warmup

    @property
    def last_used(self) -> Variant | None:
        return self.all[0] if self.all else None

    def choose(self, call: Call) -> Choice:
        """What this rank would do."""
        for variant in self.all:
            if (parts := variant.match(call)) is not None:
                action = variant.action(parts, self.warmup)
                if action > Action.MISMATCH:
                    return Choice(action, variant, parts)
        return _NO_VARIANT

    def agree(self, call: Call, own: Choice, flag: bool) -> tuple[Choice, bool]:
        """The choice that suits every rank, and whether any of them has raised the flag."""
        if not self.peers.groups:
            return own, flag
        choices = [self._ask(variant, call, own) for variant in self.all]
        actions = [choice.action for choice in choices]
        actions += [Action.MISMATCH] * (_KEPT_VARIANTS - len(actions))
        all_have_some, no_flag, *lowest = self.peers.lowest([bool(choices), not flag, *actions])
        if not all_have_some:  # a rank has started over, so all do
            choices = []
        pairs = zip(choices, lowest, strict=False)
        agreed = [choice._replace(action=Action(action)) for choice, action in pairs]
        self.all[:] = [x.variant for x in agreed if x.variant and x.action is not Action.DEAD]
        first_usable = next((x for x in agreed if x.action > Action.MISMATCH), _NO_VARIANT)
        return first_usable, not no_flag

    def background_of(self, call: Call) -> tuple[str, int]:
        """Why the call needs a new variant, and how many warm-up calls that one has had."""
        if not self.all:
            return "the first calls", 0
        reason, _ = self.all[0].difference(call)
        calls = 0
        for each in reversed(self.all):
            if each.was_captured:
                continue
            # What a first call sets up, or the gradients that it leaves, prolong no warm-up.
            _, is_own_doing = each.difference(call)
            if is_own_doing and each.calls >= calls:
                reason = each.reason
                calls = each.calls
        return reason, calls

    def clear(self) -> None:
        self.all.clear()

    def drop_dead(self) -> None:
        if not self.peers.groups:  # ranks do this together, when they agree
            self.all[:] = [variant for variant in self.all if not variant.is_dead()]

    def add(self, variant: Variant) -> None:
        if len(self.all) >= _KEPT_VARIANTS:
            spare = (each for each in reversed(self.all) if not each.was_captured)
            self.all.remove(next(spare, self.all[-1]))
        self.all.insert(0, variant)

    def move_to_front(self, variant: Variant) -> None:
        if variant is not self.all[0]:
            self.all.remove(variant)
            self.all.insert(0, variant)

    def make_room_for_a_graph(self) -> None:
        with_graphs = [each for each in self.all if each.graph]
        for variant in with_graphs[_KEPT_GRAPHS - 1 :]:
            variant.drop_graph(f"it needs more than {_KEPT_GRAPHS} graphs. Pad to fewer shapes")

    def note_graph(self, graph: Graph) -> None:
        self.warmup = self._options.warmup
        if not graph.output_grads.hands_out_memory:
            return
        for variant in self.all:
            variant.stop_copying_input_grads()

    def find_peers(self, variant: Variant) -> None:
        if not parallel.is_initialized():
            return
        observation = variant.observation
        peers = Peers(
            observation.modules, observation.static_tensors.tensors, self._options.process_group
        )
        if peers.groups != self.peers.groups:
            # Until now each rank has kept variants of its own.
            self.all[:] = [variant]
            variant.restart_warm_up()
        self.peers = peers
        is_first = not any(each.was_captured for each in self.all)
        self.warmup = max(self._options.warmup, peers.least_warmup(is_first))

    def _ask(self, variant: Variant, call: Call, own: Choice) -> Choice:
        if variant is own.variant:
            return own
        if (parts := variant.match(call)) is None:
            is_dead = own.variant is None and variant.is_dead()
            return Choice(Action.DEAD if is_dead else Action.MISMATCH, variant)
        return Choice(variant.action(parts, self.warmup), variant, parts)
