"""Runs an optimizer's steps, and keeps its plan current."""

from collections.abc import Sequence
from itertools import repeat
from operator import attrgetter, is_not
from typing import Any

import torch
from torch import Tensor

from . import compile_mode, memory
from .batch import Gathered
from .cohort import Cohort
from .lockstep import Runner, run_in_lockstep
from .plan import Plan
from .planner import Nonzero, draft
from .program import keep_gradient
from .recipe import Job, Recipe
from .sharding import local_part
from .slot import is_trainable, parameter_name
from .sparse import RowUpdate, densify, lists_few_rows
from .state import check_entries

# A carried number that the engine itself advances, once a step.
STEPS_TAKEN = "steps_taken"

_CARRIED_DTYPES = {
    "grad_norm": torch.float32,
    "skipped_steps": torch.int64,
    STEPS_TAKEN: torch.int64,
}
_get_grad, _get_layout = attrgetter("grad"), attrgetter("layout")


class Engine:
    def __init__(self, recipe: Recipe, compile: bool | None) -> None:
        self.recipe = recipe
        self.set_compile(compile)
        self.nonzero: Nonzero = set()
        # Whether large tensors must be able to step one by one, during backward.
        self.apart = False
        # Numbers that a step leaves for the next one, or for the user.
        self.carried: dict[str, Tensor] = {}
        # A CUDA graph may go on writing to these, so their memory is not handed back.
        self.captured: set[Plan] = set()

    def set_compile(self, compile: bool | None) -> None:
        self.compile = compile_mode.resolve(compile)
        self.eager_reason = "compile is off" if self.compile is False else None
        self.plan: Plan | None = None

    def carry(self, name: str, device: torch.device | str = "cpu") -> Tensor:
        if name not in self.carried:
            with torch.inference_mode(False):
                dtype = _CARRIED_DTYPES.get(name, torch.float64)
                self.carried[name] = torch.zeros((), dtype=dtype, device=device)
        return self.carried[name]

    def step(self, job: Job) -> None:
        if self.plan and (gathered := self.plan.gather_if_usual(job, self.nonzero)) is not None:
            present = self.plan.present
            assert present is not None
            self.begin(job)
            self.update(job, gathered, present, [])
            return
        fits = self.fits(job)
        params = self.plan.params if self.plan and fits else job.params()
        grads = list(map(_get_grad, params))
        present = list(map(is_not, grads, repeat(None)))
        sparse = self.check_layouts(job, grads, present)
        if not (fits and self._covers(job, grads, present, sparse)):
            self._build(job, all_trainable=False)
        self.begin(job)
        self.update(job, grads, present, sparse)

    def prepare(self, job: Job) -> Plan:
        """Have a plan for every trainable parameter, with current floats. No value changes."""
        trainable = list(map(is_trainable, job.params()))
        plan = self.plan if self.fits(job) else None
        if plan is None or not plan.covers(trainable):
            del plan
            plan = self._build(job, all_trainable=True)
        self.take_edits(job)
        self.push(job)
        return plan

    def fits(self, job: Job) -> bool:
        return self.plan is not None and self.plan.fits(job, self.nonzero)

    def push(self, job: Job) -> None:
        if self.plan is not None:
            self.plan.hypers.push(job.groups, job.settings)

    def take_edits(self, job: Job) -> None:
        plan = self.plan
        if plan is not None and not plan.windows.unchanged(job.state):
            _refuse_capture("optimizer.state has been edited")
            with torch.inference_mode(False), torch.no_grad():
                plan.windows.take_edits(job.state, show_again=plan.was_captured)
            plan.present = None

    def begin(self, job: Job, prepared: bool = False) -> None:
        """Open a step: bring the state and the numbers on the devices up to date."""
        plan = self.plan
        assert plan is not None
        if not prepared:
            self.take_edits(job)
            self.push(job)
        if STEPS_TAKEN in self.carried:
            self.carried[STEPS_TAKEN].add_(1)
        plan.hypers.write({**job.arguments, **self.carried})
        if any(map(memory.is_capturing, plan.devices)):
            self.captured.add(plan)
            plan.was_captured = True

    def update(self, job: Job, grads: Any, present: list[bool], sparse: list[int]) -> None:
        """Update every tensor that has a gradient in `grads`, which go by ordinal."""
        plan = self.plan
        assert plan is not None
        if present is not plan.present and present != plan.present:
            plan.select(present, job.state)
        runners: list[Runner] = list(plan.running)
        if not plan.is_plain:
            for ordinal, slot in plan.slots.items():
                if present[ordinal] and ordinal not in sparse:
                    grads[ordinal] = memory.as_real(local_part(grads[ordinal], slot.param))
        for ordinal in sparse:
            table = plan.cohort_of[ordinal]
            if self._wants_rows(job, ordinal, grads[ordinal]) and len(table.slots) == 1:
                rows = plan.hypers.rows[table.device]
                runners[runners.index(table)] = RowUpdate(
                    table, rows, len(job.groups), grads[ordinal]
                )
            else:
                grads[ordinal] = memory.as_real(densify(grads[ordinal]))

        run_in_lockstep(runners, grads)
        for name in plan.carries:
            self.carried[name].copy_(runners[0].vectors["carried", name][0])
        if self.recipe.rule is not keep_gradient and not isinstance(grads, Gathered):
            plan.bump_versions()

    def update_one(self, job: Job, cohort: Cohort, grad: Tensor) -> None:
        """Update the only tensor of a cohort, from a dense gradient."""
        assert self.plan is not None
        (slot,) = cohort.slots
        self.plan.windows.show(job.state, [slot])
        run_in_lockstep([cohort], {slot.ordinal: memory.as_real(grad)})
        torch.autograd.graph.increment_version(slot.param)

    def check_layouts(self, job: Job, grads: Sequence[Any], present: Sequence[bool]) -> list[int]:
        """Refuse the layouts that the rule cannot take, and return the ordinals of sparse ones."""
        given = grads if all(present) else [grad for grad in grads if grad is not None]
        if set(map(_get_layout, given)) <= {torch.strided}:
            return []
        sparse = []
        for ordinal, (index, place) in enumerate(job.places()):
            grad, group = grads[ordinal], job.groups[index]
            if grad is None or grad.layout == torch.strided:
                continue
            if not grad.is_sparse or self.recipe.sparse_support(group) == "refused":
                raise RuntimeError(
                    f"{parameter_name(group, index, place)} has a sparse gradient ({grad.layout}), "
                    f"which {self.recipe.name} does not support; SGD, Adagrad and the "
                    "sparse=True groups of SparseLamb take torch.sparse_coo"
                )
            sparse.append(ordinal)
        return sparse

    def _covers(self, job: Job, grads: list[Any], present: list[bool], sparse: list[int]) -> bool:
        plan = self.plan
        assert plan is not None
        return (present == plan.present or plan.covers(present)) and not any(
            self._wants_rows(job, ordinal, grads[ordinal])
            and len(plan.cohort_of[ordinal].slots) > 1
            for ordinal in sparse
        )

    def _wants_rows(self, job: Job, ordinal: int, grad: Tensor) -> bool:
        assert self.plan is not None
        slot = self.plan.slots[ordinal]
        return (
            job.rows_suffice
            and not self.apart
            and slot.alone
            and self.plan.cohort_of[ordinal].sharding is None
            and self.recipe.sparse_support(job.groups[slot.group]) == "rows"
            and not grad.is_complex()
            and lists_few_rows(grad)
        )

    def _build(self, job: Job, *, all_trainable: bool) -> Plan:
        _refuse_capture("the optimizer's buffers must be built, or its parameters have changed")
        for group in job.groups:
            self.recipe.check_group(group)
        # The old plan's hold on the parameters would look like another owner's.
        self.plan = None
        with torch.inference_mode(False), torch.no_grad():
            layout = draft(
                self.recipe, job, self.nonzero, all_trainable=all_trainable, apart=self.apart
            )
            check_entries((slot for slots, _ in layout.cohorts for slot in slots), job.state)
            if self.eager_reason is None:
                self.eager_reason = compile_mode.compile_all(layout.programs, bool(self.compile))
            plan = self.plan = Plan(layout, self.recipe, job, compiled=self.eager_reason is None)
            for device in plan.devices[:1]:
                for name in {*self.carried, *plan.carries}:
                    number = self.carry(name, device)
                    self.carried[name] = number.to(device, non_blocking=device.type == "cuda")
        return plan


def _refuse_capture(reason: str) -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            f"{reason}, which cannot be dealt with during CUDA graph capture: "
            "call optimizer.prepare(), or take one ordinary step, before capturing"
        )
