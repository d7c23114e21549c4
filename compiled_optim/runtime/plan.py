"""The buffers and launches for one arrangement of parameters. A plan can always be rebuilt."""

from collections.abc import Sequence
from itertools import chain, compress

import torch
from torch import Tensor

from .._torch import cuda, private
from ..compiler.operands import GRAD, WEIGHT, Ref, Role
from ..storage import memory, tracker
from ..storage.hypers import Hypers
from ..storage.sharding import is_distributed
from ..storage.slot import Slot, check_overlap, is_large
from ..storage.state import State, StateBuffers
from ..storage.tracker import Tracker
from ..storage.watch import Contents, Forms
from .cohort import Cohort
from .compiled import CompiledPasses
from .eager import Pool
from .group_numbers import find_numbers
from .inputs import Algorithm, StepInputs
from .matrices import lend_scratch
from .passes import allocate_vectors
from .planner import Draft, Nonzero, setting_of


class Plan:
    tracker: Tracker | None
    # The slots that had a gradient last, as the tracker and as Python saw them.
    _present: list[Slot]
    _statuses: list[bytes] | None
    _addresses: list[tuple[int, int]] | None

    def __init__(self, draft: Draft, algorithm: Algorithm, inputs: StepInputs) -> None:
        groups = inputs.groups
        self.params, self.identity = inputs.params(), object()
        self._listed = Contents([group["params"] for group in groups])
        # The groups and settings for which the options were last checked and the numbers pushed.
        self.settled: Contents | None = None
        self.transforms, self._answers = inputs.transforms, draft.answers

        members = [slots for slots, _ in draft.cohorts]
        self.slots = dict(sorted((s.param_index, s) for slots in members for s in slots))
        self.indices = {id(slot.param): param_index for param_index, slot in self.slots.items()}
        self.outsiders = [
            p for param_index, p in enumerate(self.params) if param_index not in self.slots
        ]
        self.devices = list(dict.fromkeys(slots[0].device for slots in members))
        used: list[dict[Ref, torch.dtype]] = [{} for _ in groups]
        for slots in members:
            for index in {slot.group for slot in slots}:
                used[index].update(slots[0].program.dtypes)
        self.hypers = Hypers(used, self.devices, algorithm.check_group)

        # Why each weight has not moved into a flat buffer, or None if it has.
        self.left_in_place = {
            param_index: slot.why_unmovable() or (None if algorithm.flatten else "flatten is off")
            for param_index, slot in self.slots.items()
        }
        self.cohorts = []
        for slots, sharding in draft.cohorts:
            _flatten([slot for slot in slots if self.left_in_place[slot.param_index] is None])
            vectors = allocate_vectors(slots, self.hypers.rows[slots[0].device], len(groups))
            self.cohorts.append(Cohort(slots, vectors, sharding))
        lend_scratch(members)
        self.buffers = StateBuffers(members, inputs.state)
        self.numbers = find_numbers(self.cohorts)
        self.hypers.shared = {n.name: n.cell for n in self.numbers if n.spec.per == "optimizer"}
        self.cohort_of = {
            slot.param_index: cohort for cohort in self.cohorts for slot in cohort.slots
        }
        # The large tensors that can step by themselves.
        self.independent = {
            n for n, c in self.cohort_of.items() if len(c.slots) == 1 and is_large(self.params[n])
        }
        self.carries: dict[str, Tensor] = {}
        for cohort in self.cohorts:
            for ref in cohort.program.refs(Role.CARRIED):
                if ref.name not in cohort.program.numbers and ref.name not in self.carries:
                    self.carries[ref.name], cohort.always_runs = cohort.vectors[ref][0], True

        self._members = [slot.param for slot in self.slots.values()]
        self.is_distributed = any(map(is_distributed, self._members))
        self._forms = Forms(self.weights(), with_addresses=False)
        self._grad_dtypes = {n: slot.program.dtypes[GRAD] for n, slot in self.slots.items()}
        self._can_track = algorithm.target == WEIGHT and not any(
            is_distributed(slot.param)
            or slot.is_staged
            or slot.program.reads_listing
            or slot.param.is_complex()
            or slot.program.dtypes[GRAD] != slot.program.dtypes[WEIGHT]
            for slot in self.slots.values()
        )
        self._compiled: list[CompiledPasses] = []
        self.was_captured = False
        self._forget_selection()

    def start(self, label: str | None) -> None:
        """Choose between kernels and eager functions; see `Cohort.start`. All state stays."""
        self._forget_selection()
        pool: Pool = {}
        for cohort in self.cohorts:
            with cuda.outside_capture(cohort.device), torch.inference_mode(False), torch.no_grad():
                cohort.start(label, pool)
        self._compiled = [c.passes for c in self.cohorts if isinstance(c.passes, CompiledPasses)]

    def fits(self, inputs: StepInputs, nonzero: Nonzero) -> bool:
        """Whether the parameters, their forms and the options are still those it was built for."""
        return self.fits_groups(inputs, nonzero) and self._forms.hold(self.weights())

    def fits_members(self, inputs: StepInputs) -> bool:
        lists = [group["params"] for group in inputs.groups]
        return inputs.transforms == self.transforms and self._listed.hold(lists)

    def fits_groups(self, inputs: StepInputs, nonzero: Nonzero) -> bool:
        if not self.fits_members(inputs):
            return False
        for group, answers in zip(inputs.groups, self._answers, strict=True):
            if list(map(setting_of(group, (), nonzero).answer, answers)) != [*answers.values()]:
                return False
        return True

    def covers(self, present: Sequence[bool]) -> bool:
        return all(map(self.slots.__contains__, compress(range(len(present)), present)))

    def would_narrow(self, grads: Sequence[Tensor | None]) -> bool:
        """Whether a gradient, by index, has a dtype that its program's cannot hold."""
        return any(
            (grad := grads[param_index]) is not None
            and grad.dtype is not dtype
            and torch.promote_types(grad.dtype.to_real(), dtype) != dtype
            for param_index, dtype in self._grad_dtypes.items()
        )

    def take_edits(self, state: State, in_place: bool = False) -> None:
        self._forget_selection()
        with torch.inference_mode(False), torch.no_grad():
            pinned = self.was_captured
            self.buffers.take_edits(state, in_place=in_place or pinned, show_again=pinned)
            for cohort in self.cohorts:
                cohort.passes.follow_buffers()
        self.buffers.remember(state)

    def start_tracking(self) -> None:
        """Use the native loop from now on, if it can serve. The weights' forms must fit."""
        if self.tracker is None and self._can_track and self._compiled and tracker.library:
            cells = dict(chain.from_iterable(passes.tracked_cells() for passes in self._compiled))
            self.tracker = Tracker(self.params, cells)

    def select_tracked(self, state: State, have_moved: bool) -> None:
        """As `select`, from the statuses that the tracker has left."""
        statuses = [passes.statuses for passes in self._compiled]
        if statuses != self._statuses:
            chosen = (
                compress(p.slots, own) for p, own in zip(self._compiled, statuses, strict=True)
            )
            self._select(list(chain.from_iterable(chosen)), state)
            self._statuses = statuses
        elif have_moved:
            self._statuses = None
            check_overlap(self._present)
            self._statuses = statuses

    def select(self, grads: Sequence[Tensor | None], state: State) -> None:
        """Say, by index, which parameters have a gradient from now on."""
        addresses = [
            (param_index, weight.data_ptr())
            for param_index, weight in zip(self.slots, self.weights(), strict=True)
            if grads[param_index] is not None
        ]
        if addresses != self._addresses:
            self._select([self.slots[param_index] for param_index, _ in addresses], state)
            self._addresses = addresses

    def bump_versions(self) -> None:
        """Kernels write by address, so autograd must be told of the change."""
        updated = [slot.param for slot in self._present]
        if self.is_distributed:
            updated += map(private.local_shard, list(updated))
        torch.autograd.graph.increment_version(updated)

    def weights(self) -> list[Tensor]:
        members = self._members
        return list(map(private.local_shard, members)) if self.is_distributed else members

    def _select(self, present: list[Slot], state: State) -> None:
        self._statuses = self._addresses = None
        check_overlap(present)
        self.buffers.show(state, present)
        busy = {self.cohort_of[slot.param_index] for slot in present}
        self.running = [cohort for cohort in self.cohorts if cohort.always_runs or cohort in busy]
        self._present = present

    def _forget_selection(self) -> None:
        self.tracker = self._statuses = self._addresses = None


def _flatten(slots: Sequence[Slot]) -> None:
    if slots := [slot for slot in slots if slot.numel]:
        dtype, device = slots[0].program.dtypes[WEIGHT], slots[0].device
        buffers = memory.allocate([slot.layout for slot in slots], dtype, device)
        for slot, buffer in zip(slots, buffers, strict=True):
            memory.move(slot.param, buffer)
