"""The graphs that are kept of one function, and which of them suits a call."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

from . import recorders
from .frozen import Frozen
from .graph import Graph
from .ranks import Peers

# Each graph keeps its own activations and gradients, so only a few are remembered.
KEPT = 4


class Variant:
    """The function for one form of arguments. It has a graph once it has warmed up."""

    frozen: Frozen | None = None
    graph: Graph | None = None

    def __init__(self, form: Any) -> None:
        self.form = form

    def applies(self) -> bool:
        """Whether it suits a call that has its form. If not, it may suit a later one."""
        return True

    def is_intact(self) -> bool:
        return self.frozen is None or self.frozen.is_intact()


V = TypeVar("V", bound=Variant)


class Variants(Generic[V]):
    """Every rank lists the same variants in the same order, the last used first."""

    def __init__(self, rehearse: bool, group: Any) -> None:
        if group is not None and not isinstance(group, torch.distributed.ProcessGroup):
            raise TypeError(f"process_group must be a group that this rank is in, not {group!r}")
        self.all: list[V] = []
        self.peers = Peers([], [], None)
        self._rehearse = rehearse
        self._recorders: dict[torch.device, recorders.Recorder | None] = {}

    def recorder(self, device: torch.device) -> recorders.Recorder | None:
        if device not in self._recorders:
            self._recorders[device] = recorders.recorder_for(device, self._rehearse)
        return self._recorders[device]

    def choose(self, form: Any, on_empty: Callable[[], None] | None = None) -> V | None:
        """The variant that suits the call on every rank. If one is stale, all are dropped."""
        suitable = self._suitable(form)
        if suitable is None:
            self.all.clear()
        if on_empty and not self.all:
            on_empty()
        if self.peers.groups:
            all_have_some, suitable = self.peers.agree(bool(self.all), suitable or 0)
            if not all_have_some:
                self.all.clear()
        if not suitable:
            return None
        if not suitable & 1:
            self.all.insert(0, self.all.pop((suitable & -suitable).bit_length() - 1))
        return self.all[0]

    def add(self, variant: V) -> V:
        self.all[:] = [variant, *self.all[: KEPT - 1]]
        return variant

    def least_warmup(self) -> int:
        return self.peers.least_warmup(is_first=not any(each.graph for each in self.all))

    def _suitable(self, form: Any) -> int | None:
        """A bit for each variant that suits this rank, or None if any is stale."""
        bits = 0
        for index, variant in enumerate(self.all):
            if variant.form == form and variant.applies():
                if not variant.is_intact():
                    return None
                bits |= 1 << index
                if not self.peers.groups:
                    break
        return bits if bits or all(variant.is_intact() for variant in self.all) else None


def check_count(name: str, count: Any) -> None:
    if not isinstance(count, int) or count < 1:
        raise ValueError(f"{name} must be a whole number, at least 1, not {count!r}")
