"""The buffers and launches for one arrangement of parameters. A plan can always be rebuilt."""

from collections.abc import Sequence
from itertools import chain, compress
from operator import is_

import torch
from torch import Tensor

from . import private
from .batch import Gathered
from .cohort import Cohort
from .hypers import Hypers
from .planner import Draft, Nonzero, setting_of
from .program import keep_gradient
from .recipe import Job, Recipe
from .roll_call import RollCall, library
from .sharding import is_distributed
from .state import State, StateWindows, state_holds


class Plan:
    def __init__(self, draft: Draft, recipe: Recipe, job: Job, compiled: bool) -> None:
        groups = job.groups
        self.params = job.params()
        self._group_sizes = [len(group["params"]) for group in groups]
        self.transforms, self._answers = job.transforms, draft.answers

        programs = dict.fromkeys(slots[0].program for slots, _ in draft.cohorts)
        refs = dict.fromkeys(ref for p in programs for stage in p.stages for ref in stage.refs)
        self.devices = list(dict.fromkeys(slots[0].weight.device for slots, _ in draft.cohorts))
        self.hypers = Hypers(refs, len(groups), self.devices, recipe.check_group)
        self.cohorts = [
            Cohort(
                slots,
                self.hypers.rows[slots[0].weight.device],
                len(groups),
                job.state,
                sharding,
                compiled,
            )
            for slots, sharding in draft.cohorts
        ]
        self.slots = {slot.ordinal: slot for cohort in self.cohorts for slot in cohort.slots}
        self.slots = dict(sorted(self.slots.items()))
        self.cohort_of = {slot.ordinal: cohort for cohort in self.cohorts for slot in cohort.slots}
        self.ordinals = {id(slot.param): ordinal for ordinal, slot in self.slots.items()}
        # The large tensors that can step by themselves.
        self.independent = {
            n for n, slot in self.slots.items() if slot.alone and len(self.cohort_of[n].slots) == 1
        }
        self.carries = self.cohorts[0].program.named("carried") if self.cohorts else []

        self._members = [slot.param for slot in self.slots.values()]
        self.is_distributed = any(map(is_distributed, self._members))
        # Gradients need converting unless every parameter is a plain real tensor.
        self.is_plain = not self.is_distributed and not any(map(Tensor.is_complex, self._members))
        self._placed = [tensor.detach() for tensor in self._locals()]
        self._addresses = list(map(Tensor.data_ptr, self._placed))
        self._solos = [slot for slot in self.slots.values() if slot.alone]
        writes_weights = recipe.rule is not keep_gradient
        self._roll_call = self._enrol() if compiled and writes_weights else None
        holds = self._roll_call.state_holds if self._roll_call else state_holds
        self.windows = StateWindows(list(self.slots.values()), job.state, holds)
        self.was_captured = False
        self.present: list[bool] | None = None
        self.running: list[Cohort] = []
        self.updated: list[Tensor] = []

    def fits(self, job: Job, nonzero: Nonzero) -> bool:
        """Whether the parameters, their memory and the options are still those it was built for."""
        if not self._fits_groups(job, nonzero):
            return False
        tensors = self._locals()
        if list(map(Tensor.data_ptr, tensors)) != self._addresses:
            return False
        # There may be another view at the same address, as after `p.data = p.data.t()`.
        return all(map(Tensor.is_set_to, tensors, self._placed))

    def gather_if_usual(self, job: Job, nonzero: Nonzero) -> Gathered | None:
        """Take the gradients by roll call, if the plan fits and the same tensors have one again."""
        if self._roll_call is None or self.present is None or not self._fits_groups(job, nonzero):
            return None
        if self._roll_call.take() != bytes(self.present):
            return None
        return Gathered((slot.ordinal, slot.param.grad) for slot in self._solos)

    def _fits_groups(self, job: Job, nonzero: Nonzero) -> bool:
        lists = [group["params"] for group in job.groups]
        if (
            job.transforms != self.transforms
            or list(map(len, lists)) != self._group_sizes
            or not all(map(is_, chain.from_iterable(lists), self.params))
        ):
            return False
        for index, (group, answers) in enumerate(zip(job.groups, self._answers, strict=True)):
            if list(map(setting_of(group, index, 0, nonzero).answer, answers)) != [
                *answers.values()
            ]:
                return False
        return True

    def covers(self, present: Sequence[bool]) -> bool:
        return all(map(self.slots.__contains__, compress(range(len(present)), present)))

    def select(self, present: list[bool], state: State) -> None:
        """Say, by ordinal, which parameters have a gradient from now on."""
        self.running = [
            cohort
            for cohort in self.cohorts
            if cohort.always_runs or any(present[slot.ordinal] for slot in cohort.slots)
        ]
        for cohort in self.running:
            cohort.select(present)
        self.windows.show(state, (slot for n, slot in self.slots.items() if present[n]))
        self.present, self.updated = present, list(compress(self.params, present))
        if self.is_distributed:
            self.updated += map(private.local_shard, list(self.updated))

    def bump_versions(self) -> None:
        """Kernels write through other tensors, so autograd must be told of the change."""
        torch.autograd.graph.increment_version(self.updated)

    def _enrol(self) -> RollCall | None:
        if not (self.is_plain and self.devices == [torch.device("cpu")] and (native := library())):
            return None
        batches = (batch for cohort in self.cohorts for batch in cohort.batches)
        homes = {n: home for batch in batches for n, home in batch.grad_homes().items()}
        return RollCall(
            native, self.params, dict(zip(self.slots, self._placed, strict=True)), homes
        )

    def _locals(self) -> list[Tensor]:
        members = self._members
        return list(map(private.local_shard, members)) if self.is_distributed else members
