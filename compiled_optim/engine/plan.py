"""The buffers and launches for one arrangement of parameters. A plan can always be rebuilt."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, compress
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch import cuda, private
from compiled_optim.compiler.operands import GRAD, WEIGHT, Ref
from compiled_optim.devices import kind_of

from .addresses import AddressTable, length_of
from .arrangement import Arrangement, Nonzero, options_of, setting_of
from .checked_groups import CheckedGroups
from .cohort import Cohort
from .compiled import CompiledPasses
from .eager import Pool
from .gradients import Gradients
from .inputs import Algorithm, StepInputs
from .matrices import lend_scratch
from .passes import allocate_vectors
from .python_tracker import PythonTracker
from .storage import memory, tracker, watch
from .storage.hypers import Hypers, Tables
from .storage.sharding import is_distributed
from .storage.slot import Slot, can_be_trained, check_overlap
from .storage.state import State, StateBuffers
from .storage.tracker import Tracked, Tracker

_get_params = itemgetter("params")


class Plan:
    """It holds no parameter: `params` has them only while the engine is being called."""

    tracker: Tracker | PythonTracker | None
    # The cohorts that take part in this step, and the slots that have a gradient.
    running: list[Cohort]
    _present: list[Slot]
    # What they were chosen for: Python's list of the gradients, or the tracker's.
    _selection: Any

    def __init__(
        self,
        arrangement: Arrangement,
        algorithm: Algorithm,
        inputs: StepInputs,
        params: list[Tensor],
        will_compile: bool,
        on_drop: Callable[..., None],
    ) -> None:
        groups, members = inputs.groups, [slots for slots, _ in arrangement.cohorts]
        self._params, self.identity, self.was_captured = params, object(), False
        self._listed = watch.Contents([params], keeps_alive=False)
        self.group_lengths = [len(group["params"]) for group in groups]
        self.transforms, self._answers = inputs.transforms, arrangement.answers
        # What the groups held when their options were last checked and their numbers pushed.
        self.settled: object = None
        self.checked = CheckedGroups(groups, self._answers)

        self.slots = dict(sorted((s.param_index, s) for slots in members for s in slots))
        self.outsiders = [index for index in range(len(params)) if index not in self.slots]
        self.devices = list(dict.fromkeys(slots[0].device for slots in members))
        used: list[dict[Ref, torch.dtype]] = [{} for _ in groups]
        for slots in members:
            for index in {slot.group for slot in slots}:
                used[index].update(slots[0].program.dtypes)
        room = dict.fromkeys(self.devices, 0)
        for slots in members:
            room[slots[0].device] += length_of(slots)
        self.hypers = Hypers(used, room, algorithm.check_group)

        # Why each weight has not moved into a flat buffer, or None if it has.
        self.left_in_place: dict[int, str | None] = {}
        self.cohorts = []
        for slots, sharding in arrangement.cohorts:
            self.left_in_place |= _flatten(slots, algorithm.flatten, will_compile)
            rows = self.hypers.shared.rows[slots[0].device]
            vectors = allocate_vectors(slots, rows, len(groups))
            self.cohorts.append(Cohort(slots, vectors, sharding))
        lend_scratch(members)
        self.batches = [cohort.batch for cohort in self.cohorts if cohort.batch]
        self.buffers = StateBuffers(members, inputs.state, on_drop)
        self.cohort_of = {slot.param_index: c for c in self.cohorts for slot in c.slots}

        self._is_distributed = any(is_distributed(slot.param) for slot in self.slots.values())
        self.converts_gradients = not all(slot.is_ordinary for slot in self.slots.values())
        self._forms = watch.Forms(self._weights(), with_addresses=False)
        self._grad_dtypes = {n: slot.program.dtypes[GRAD] for n, slot in self.slots.items()}

    def start(self, label: str | None) -> None:
        """Choose between kernels and eager functions; see `Cohort.start`. All state stays."""
        self._forget_selection()
        pool: Pool = {}
        for device in self.devices:
            cohorts = [cohort for cohort in self.cohorts if cohort.device == device]
            with cuda.outside_capture(device), torch.inference_mode(False), torch.no_grad():
                members = [cohort.slots for cohort in cohorts]
                mailbox = self.hypers.shared.mailboxes.get(device)
                table = None if label is None else AddressTable(members, mailbox)
                for cohort in cohorts:
                    cohort.start(label, pool, table)
        self._compiled = [c.passes for c in self.cohorts if isinstance(c.passes, CompiledPasses)]

    @property
    def is_compiled(self) -> bool:
        return bool(self._compiled)

    def fits_members(self, inputs: StepInputs) -> bool:
        return (
            inputs.transforms == self.transforms
            and [*map(len, map(_get_params, inputs.groups))] == self.group_lengths
            and self._listed.hold([self._params])
        )

    def fits_options(self, inputs: StepInputs, nonzero: Nonzero) -> bool:
        for group, answers in zip(inputs.groups, self._answers, strict=True):
            setting = setting_of(group, (), nonzero.setdefault(id(group), set()))
            if list(map(setting.answer, answers)) != [*answers.values()]:
                return False
        return True

    def fits_weights(self) -> bool:
        return self._forms.hold(self._weights())

    def covers(self, grads: Mapping[int, Tensor]) -> bool:
        """Whether each gradient has a slot, whose program's dtype can hold it."""
        for index, grad in grads.items():
            if grad.dtype is not (dtype := self._grad_dtypes.get(index)) and (
                dtype is None or torch.promote_types(grad.dtype.to_real(), dtype) != dtype
            ):
                return False
        return True

    def lacks_buffers(self, state: State) -> bool:
        params = map(self._params.__getitem__, self.outsiders)
        return any(state.get(param) and can_be_trained(param) for param in params)

    def settle(self, inputs: StepInputs) -> None:
        if self.hypers.are_immutable and not self.checked.has_list_option:
            self.checked.remember(map(options_of, inputs.groups), inputs.settings)
            self.settled = watch.reader().identities(inputs.numbers())

    def read_numbers_from(self, tables: Tables) -> None:
        for cohort in self.cohorts:
            cohort.vectors.update(tables.rows[cohort.device])
            cohort.follow_buffers()
        for batch in self.batches:
            batch.reader.in_users_graph = tables is not self.hypers.shared

    def sync_graphs(self) -> None:
        """Give the user's own graphs the numbers that have been pushed."""
        self.hypers.sync_graphs()
        for batch in self.batches:
            batch.reader.sync_graphs()

    def take_edits(self, state: State, in_place: bool = False) -> None:
        self._forget_selection()
        with torch.inference_mode(False), torch.no_grad():
            pinned = self.was_captured
            self.buffers.take_edits(state, in_place=in_place or pinned, show_again=pinned)
            for cohort in self.cohorts:
                cohort.follow_buffers()
        self.buffers.remember(state)

    def start_tracking(self) -> None:
        """Use a tracker from now on, if one can serve. The weights' forms must fit."""
        if not self._compiled or self.converts_gradients:
            return
        if tracker.library:
            cells = dict(chain.from_iterable(passes.tracked_cells() for passes in self._compiled))
            self.tracker = Tracker(self._params, cells)
        elif self.tracker is None:
            self.tracker = PythonTracker(self._params, self._compiled)

    def track(self, state: State) -> Tracked | None:
        """Have the tracker take the gradients, unless anything is unusual."""
        if self.tracker is None or not self.buffers.watch.holds(state):
            return None
        selection, self._selection = self._selection, None
        if (taken := self.tracker.take()) is None:
            return None
        tracked, has_changed = taken
        if has_changed or selection is not self.tracker:
            chosen = (compress(passes.slots, passes.statuses) for passes in self._compiled)
            self._select(list(chain.from_iterable(chosen)), state, is_partial=False)
        self._selection = self.tracker
        return tracked

    def select(self, gradients: Gradients, state: State) -> None:
        """Say which parameters have a gradient from now on."""
        weights = map(self._params.__getitem__, gradients.tensors)
        local = map(private.local_shard, weights) if self._is_distributed else weights
        selection = [gradients.is_partial, *gradients.tensors, *map(Tensor.data_ptr, local)]
        if selection != self._selection:
            self._selection = None
            self._select([self.slots[i] for i in gradients.tensors], state, gradients.is_partial)
            self._selection = selection

    def bump_versions(self) -> None:
        """Kernels write by address, so autograd must be told of the change."""
        updated = [self._params[slot.param_index] for slot in self._present]
        if self._is_distributed:
            updated += map(private.local_shard, list(updated))
        torch.autograd.graph.increment_version(updated)

    def _weights(self) -> list[Tensor]:
        members = [*map(self._params.__getitem__, self.slots)] if self.outsiders else self._params
        return list(map(private.local_shard, members)) if self._is_distributed else members

    def _select(self, present: list[Slot], state: State, is_partial: bool) -> None:
        check_overlap(present)
        self.buffers.show(state, present)
        busy = {self.cohort_of[slot.param_index] for slot in present}
        self.running = (
            [*busy] if is_partial else [c for c in self.cohorts if c.always_runs or c in busy]
        )
        self._present = present

    def _forget_selection(self) -> None:
        self.tracker = self._selection = None


def _flatten(slots: Sequence[Slot], flatten: bool | None, will_compile: bool) -> dict[int, Any]:
    """Move small weights into one buffer, if asked or if it pays. Return why each has stayed.

    It pays for equal tensors in a CPU's eager steps, which would else gather and scatter them.
    """
    dtype, device = slots[0].program.dtypes[WEIGHT], slots[0].device
    has_streams, equals = kind_of(device).has_streams, Counter(slot.layout for slot in slots)

    def why_staying(slot: Slot) -> str | None:
        if flatten is False:
            return "flatten is off"
        if flatten is None and (will_compile or has_streams or equals[slot.layout] == 1):
            return "nothing would be gained by moving it"
        return slot.why_unmovable()

    reasons = {slot.param_index: why_staying(slot) for slot in slots}
    if moving := [slot for slot in slots if slot.numel and not reasons[slot.param_index]]:
        buffers = memory.allocate([slot.layout for slot in moving], dtype, device, has_streams)
        memory.move([slot.param for slot in moving], buffers)
    return reasons
