"""The variants that are kept of one function, and which of them suits a call on every rank."""

from typing import NamedTuple

from compiled_optim._torch import parallel

from .graph import Graph
from .inputs import Call
from .options import Options
from .ranks import Peers
from .templates import Parts
from .variant import Stage, Variant

# Each graph keeps its own activations and gradients, so only a few are remembered.
_KEPT_GRAPHS, _KEPT_VARIANTS = 4, 8


class Choice(NamedTuple):
    stage: Stage
    variant: Variant | None = None
    parts: Parts | None = None


_NO_VARIANT = Choice(Stage.UNSUITED)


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
                stage = variant.stage(parts, self.warmup)
                if stage > Stage.UNSUITED:
                    return Choice(stage, variant, parts)
        return _NO_VARIANT

    def agree(self, call: Call, own: Choice, flag: bool) -> tuple[Choice, bool]:
        """The choice that suits every rank, and whether any of them has raised the flag."""
        if not self.peers.groups:
            return own, flag
        choices = [self._ask(variant, call, own) for variant in self.all]
        stages = [choice.stage for choice in choices]
        stages += [Stage.UNSUITED] * (_KEPT_VARIANTS - len(stages))
        all_have_some, is_calm, *lowest = self.peers.lowest([bool(choices), not flag, *stages])
        pairs = zip(choices if all_have_some else [], lowest, strict=False)
        agreed = [choice._replace(stage=Stage(stage)) for choice, stage in pairs]
        self.all[:] = [x.variant for x in agreed if x.variant and x.stage is not Stage.DEAD]
        return next((x for x in agreed if x.stage > Stage.UNSUITED), _NO_VARIANT), not is_calm

    def background_of(self, call: Call) -> tuple[str, int]:
        """Why the call needs a new variant, and how many warm-up calls that one has had."""
        reason, calls = self.all[0].difference(call)[0] if self.all else "the first calls", 0
        for each in reversed(self.all):
            # What a first call sets up, or the gradients that it leaves, prolong no warm-up.
            if not each.was_captured and each.difference(call)[1] and each.calls >= calls:
                reason, calls = each.reason, each.calls
        return reason, calls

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
        for variant in [each for each in self.all if each.graph][_KEPT_GRAPHS - 1 :]:
            variant.drop_graph(f"it needs more than {_KEPT_GRAPHS} graphs. Pad to fewer shapes")

    def note_graph(self, graph: Graph) -> None:
        self.warmup = self._options.warmup
        for variant in self.all if graph.left.hands_out_memory else ():
            if variant.graph is not None and variant.graph.fed.copies:
                variant.copying.fed = False
                variant.drop_graph("it can now take its gradients from another graph")

    def find_peers(self, variant: Variant) -> None:
        if not parallel.is_initialized():
            return
        seen = variant.observation
        peers = Peers(seen.modules, seen.footprint.tensors, self._options.process_group)
        if peers.groups != self.peers.groups:
            # Until now each rank has kept variants of its own.
            self.all[:], variant.calls = [variant], 1
        self.peers = peers
        is_first = not any(each.was_captured for each in self.all)
        self.warmup = max(self._options.warmup, peers.least_warmup(is_first))

    def _ask(self, variant: Variant, call: Call, own: Choice) -> Choice:
        if variant is own.variant:
            return own
        if (parts := variant.match(call)) is None:
            is_dead = own.variant is None and variant.is_dead()
            return Choice(Stage.DEAD if is_dead else Stage.UNSUITED, variant)
        return Choice(variant.stage(parts, self.warmup), variant, parts)
