"""The optimizers of this package that a graph steps, and what each replay owes them."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from operator import itemgetter
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from compiled_optim._torch import private
from compiled_optim.core.base import BaseOptimizer
from compiled_optim.core.wrapper import Wrapper
from compiled_optim.engine.storage.watch import Contents, Forms
from compiled_optim.integrations.parameters import params_of
from compiled_optim.integrations.switch.switched import pinned_delegate

# After so many changes in a row, a new snapshot would cost more than it saves.
_SNAPSHOTS_TRIED = 3
_get_params = itemgetter("params")


def params_of_all(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    return [param for optimizer in optimizers for param in params_of(optimizer)]


def engine_side(optimizer: Optimizer) -> BaseOptimizer | None:
    """The optimizer of this package that does its work: itself, or the one behind a switch."""
    return optimizer if isinstance(optimizer, BaseOptimizer) else pinned_delegate(optimizer)


def layers_of(optimizer: Optimizer) -> list[Optimizer]:
    """An optimizer, and those that it wraps."""
    return [optimizer, *(layers_of(optimizer.optim) if isinstance(optimizer, Wrapper) else ())]


class Engines:
    """`steps` says how often the graph steps each optimizer. Making this may move weights.

    Asking three engines whether all is as it was takes longer than the rest of a replay. So one
    snapshot holds the weights and state of all, and only an engine with new numbers is asked.
    """

    def __init__(self, steps: Mapping[Optimizer, int]) -> None:
        self._stepped = list(steps)
        self._counts = list(steps.values())
        self._optimizers = [*filter(None, map(engine_side, steps))]
        layers = [layer for optimizer in self._optimizers for layer in layers_of(optimizer)]
        self._layers = [layer for layer in layers if isinstance(layer, BaseOptimizer)]
        # A wrapper around another package's optimizer does that, by address.
        self.rewrite_gradients = len(self._layers) < len(layers)
        # For each engine, what the graph holds of it, once it has been captured.
        self._captured: list[Any] = [None] * len(steps)
        self.refresh()

    def refresh(self) -> None:
        """Send the groups' numbers to the devices, and take all as it is now for intact."""
        self._pairs = [optimizer._engine_and_inputs() for optimizer in self._optimizers]
        self._fingerprints = [engine.fingerprint(inputs) for engine, inputs in self._pairs]
        self._contents: Contents | None = None
        self._changes_in_a_row = 0

    def are_intact(self) -> bool:
        """Whether they still use the graph's memory. Changed hyper-parameters are sent to it."""
        for optimizer in self._optimizers:
            optimizer._check_ready()
        is_same = self._snapshot_holds()
        if not is_same:
            self._pairs = [optimizer._engine_and_inputs() for optimizer in self._optimizers]
        for (engine, inputs), fingerprint in zip(self._pairs, self._fingerprints, strict=True):
            if is_same and engine.is_ready_to_replay(inputs, fingerprint):
                continue
            # `fits` comes first, so that the old buffers can be freed before new ones are built.
            if not engine.fits(inputs) or engine.fingerprint(inputs, True) != fingerprint:
                return False
        self._changes_in_a_row = 0 if is_same else self._changes_in_a_row + 1
        if not is_same:
            self._take_snapshot()
        return True

    def params(self) -> list[Tensor]:
        return [param for _, inputs in self._pairs for param in inputs.params()]

    @contextmanager
    def lending_to_graph(self) -> Iterator[None]:
        """Keep the optimizers' memory alive for a graph of this block."""
        with ExitStack() as stack:
            self._captured = [stack.enter_context(engine.capturing()) for engine, _ in self._pairs]
            yield
        for optimizer in self._stepped:
            private.note_step_for_schedulers(optimizer)

    def can_replay(self) -> bool:
        """Whether the graph, or the one to be captured, would miss no periodic work now."""
        each = zip(self._pairs, self._captured, self._counts, strict=True)
        return all(engine.can_replay(captured, count) for (engine, _), captured, count in each)

    def after_replay(self) -> None:
        for (engine, inputs), captured in zip(self._pairs, self._captured, strict=True):
            engine.after_replay(inputs, captured)

    def _snapshot_holds(self) -> bool:
        return (
            self._contents is not None
            and self._contents.hold(self._containers())
            and self._forms.hold(self._state)
        )

    def _take_snapshot(self) -> None:
        self._contents = None
        if self._changes_in_a_row > _SNAPSHOTS_TRIED:
            return
        entries = [entry for _, inputs in self._pairs for entry in inputs.state.values()]
        self._state = [x for entry in entries for x in entry.values() if isinstance(x, Tensor)]
        if all(map(private.is_plain, self._state)):
            self._watched = [*map(vars, self._layers), *entries]
            self._watched += [x for _, inputs in self._pairs for x in (inputs.groups, inputs.state)]
            self._groups = [group for _, inputs in self._pairs for group in inputs.groups]
            self._contents = Contents(self._containers())
            self._forms = Forms(self._state, with_addresses=True)

    def _containers(self) -> list[Any]:
        """Not the groups themselves, which a scheduler changes at every step."""
        return [*self._watched, *map(_get_params, self._groups)]
