"""Which tensors have a gradient in a step, and so which cohorts run."""

from collections.abc import Collection, Mapping, Sequence
from itertools import chain, compress
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch import private

from .cohort import Cohort
from .compiled import CompiledPasses
from .gradients import Gradients
from .python_tracker import PythonTracker
from .storage import tracker
from .storage.sharding import is_distributed
from .storage.slot import Slot, check_overlap
from .storage.state import State, StateBuffers
from .storage.tracker import Tracked, Tracker


class Selection:
    """A tracker makes it in one loop as long as all is as usual, and else Python does."""

    def __init__(
        self,
        params: list[Tensor],
        slots: Mapping[int, Slot],
        cohorts: Sequence[Cohort],
        always_running: Collection[Cohort],
        buffers: StateBuffers,
    ) -> None:
        self._params = params
        self._slots = slots
        self._cohorts = cohorts
        self._always_running = always_running
        self._buffers = buffers
        self._cohort_of = {slot.param_index: cohort for cohort in cohorts for slot in cohort.slots}
        self._has_shards = any(is_distributed(slot.param) for slot in slots.values())

        self.tracker: Tracker | PythonTracker | None = None
        self._tracked_passes: Sequence[CompiledPasses] = ()
        self.running: list[Cohort] = []
        self._present: list[Slot] = []
        # What those two were chosen for: the tracker, or Python's description of the gradients.
        self._chosen_for: Any = None

    def forget(self) -> None:
        """The kernels or the state's memory are about to change."""
        self.tracker = None
        self._chosen_for = None

    def start_tracking(self, compiled: Sequence[CompiledPasses]) -> None:
        """Use the best tracker that there is from now on. The weights' forms must fit."""
        self._tracked_passes = compiled
        if tracker.library:
            cells = dict(chain.from_iterable(passes.tracked_cells() for passes in compiled))
            self.tracker = Tracker(self._params, cells)
        elif self.tracker is None:
            self.tracker = PythonTracker(self._params, compiled)

    def track(self, state: State) -> Tracked | None:
        """Have the tracker take the gradients, unless anything is unusual."""
        if self.tracker is None or not self._buffers.watch.holds(state):
            return None
        was_tracked = self._chosen_for is self.tracker
        self._chosen_for = None
        if (taken := self.tracker.take()) is None:
            return None
        tracked, has_changed = taken
        if has_changed or not was_tracked:
            present = [
                slot
                for passes in self._tracked_passes
                for slot in compress(passes.slots, passes.statuses)
            ]
            self._choose(present, state, is_partial=False)
        self._chosen_for = self.tracker
        return tracked

    def select(self, gradients: Gradients, state: State) -> None:
        """The same for gradients that Python has read."""
        weights = map(self._params.__getitem__, gradients.tensors)
        local = map(private.local_shard, weights) if self._has_shards else weights
        description = [gradients.is_partial, *gradients.tensors, *map(Tensor.data_ptr, local)]
        if description != self._chosen_for:
            self._chosen_for = None
            present = [self._slots[index] for index in gradients.tensors]
            self._choose(present, state, gradients.is_partial)
            self._chosen_for = description

    def bump_versions(self) -> None:
        """Kernels write by address, so autograd must be told of the change."""
        updated = [self._params[slot.param_index] for slot in self._present]
        if self._has_shards:
            updated += [private.local_shard(param) for param in updated]
        torch.autograd.graph.increment_version(updated)

    def _choose(self, present: list[Slot], state: State, is_partial: bool) -> None:
        check_overlap(present)
        self._buffers.show(state, present)
        busy = {self._cohort_of[slot.param_index] for slot in present}
        if is_partial:
            self.running = list(busy)
        else:
            busy.update(self._always_running)
            self.running = [cohort for cohort in self._cohorts if cohort in busy]
        self._present = present
