"""Owns an optimizer's plan: checks it before each step, updates it, and alone replaces it."""

import contextlib
from collections.abc import Callable

import torch

from compiled_optim._torch import cuda, private
from compiled_optim.devices import kind_of
from compiled_optim.kernels.build_queue import CompileError
from compiled_optim.kernels.loaded import KernelSpec

from . import native
from .arrangement import Arrangement, Nonzero, arrange
from .compile_mode import Compile, Mode
from .gradients import Gradients, read_gradients
from .inputs import Algorithm, BorrowedParams, StepInputs
from .launches import needs_of
from .numbers import Numbers
from .plan import Plan
from .sparse import wants_rows
from .storage import watch
from .storage.slot import check_overlap, is_trainable
from .storage.state import check_entries
from .storage.tracker import Tracked, Tracker


class Planner:
    """Its callers hold the engine's lock, and have `params` borrowed."""

    def __init__(
        self, algorithm: Algorithm, compile: Compile, numbers: Numbers, on_drop: Callable[..., None]
    ) -> None:
        self._algorithm, self._numbers, self._on_drop = algorithm, numbers, on_drop
        self.mode = Mode(compile, algorithm.name)
        self.params = BorrowedParams()
        self.plan: Plan | None = None
        self._nonzero: Nonzero = {}
        self._steps_apart = False

    def for_step(self, inputs: StepInputs) -> tuple[Plan, Gradients | Tracked]:
        """A current plan, and the gradients. In a usual step Python loops over no tensor."""
        plan = self.plan
        if plan is not None and plan.fits_members(inputs) and self._follow_groups(plan, inputs):
            if (tracked := plan.track(inputs.state)) is not None:
                return plan, tracked
            gradients = read_gradients(self._algorithm, inputs, self.params)
            if plan.fits_weights() and self._covers(plan, inputs, gradients):
                self._catch_up(plan, inputs, wait=False)
                return plan, gradients
        del plan  # its hold on the state would look like another owner's
        gradients = read_gradients(self._algorithm, inputs, self.params)
        return self._build(inputs, all_trainable=False), gradients

    def for_all(self, inputs: StepInputs, wait: bool, known_to_fit: bool) -> Plan:
        """A current plan for every trainable parameter."""
        plan = self.plan if known_to_fit or self.fits(inputs) else None
        if plan is None or any(is_trainable(self.params[index]) for index in plan.outsiders):
            del plan
            plan = self._build(inputs, all_trainable=True)
            if not wait:
                return plan
        self._catch_up(plan, inputs, wait)
        self._follow_groups(plan, inputs)
        return plan

    def fits(self, inputs: StepInputs) -> bool:
        """Whether the parameters, their forms and the options are those that the plan is for."""
        if (plan := self.plan) is None or not plan.fits_members(inputs):
            return False
        is_same = self.is_settled(plan, inputs) or plan.checked.are_rescheduled(inputs.groups)
        return (is_same or plan.fits_options(inputs, self._nonzero)) and plan.fits_weights()

    def push(self, plan: Plan, inputs: StepInputs) -> bool:
        """Send the groups' numbers to the devices, if that can be done now.

        Whether the plan fits, a step will see.
        """
        if len(inputs.groups) != len(plan.group_lengths) or plan.hypers.is_capturing():
            return False
        plan.settled = None
        if self._numbers.cells:
            self._numbers.take_edits(inputs.groups)
        is_usual = plan.checked.are_rescheduled(inputs.groups)
        plan.hypers.push(inputs.groups, inputs.settings, is_usual)
        plan.hypers.send()
        for batch in plan.batches:
            batch.follow_group(inputs.groups)
        return True

    def after_step(self, inputs: StepInputs) -> None:
        """List the numbers that a step or a replay has left. A capture has left none."""
        numbers, plan = self._numbers, self.plan
        if numbers.cells and plan and (numbers.are_live or not cuda.is_any_capturing()):
            was_settled = self.is_settled(plan, inputs)
            numbers.list_in(inputs.groups)
            if was_settled:
                plan.settle(inputs)

    def adopt_loaded(self, inputs: StepInputs, push: bool) -> set[int]:
        self._numbers.follow_first_group(inputs.groups)
        plan, adopted = self.plan, set[int]()
        if plan is not None and self.fits(inputs._replace(transforms=plan.transforms)):
            plan.take_edits(inputs.state, in_place=True)
            if push:
                self.push(plan, inputs)
            adopted = plan.buffers.shown_ids()
            if not plan.lacks_buffers(inputs.state):
                return adopted
        self.plan = None
        return adopted

    def anticipate(self, inputs: StepInputs) -> None:
        """Have the kernels built that a step would need now. What is wrong, that step will say."""
        if self.mode.wants_kernels:
            with contextlib.suppress(Exception):
                found = arrange(self._algorithm, inputs, self.params, {}, all_trainable=True)
                if not _why_eager(found):
                    self.mode.anticipate(*_kernels(found))

    def set_compile(self, compile: Compile) -> None:
        self.mode.order(())
        self.mode, self.plan = Mode(compile, self._algorithm.name), None

    def set_stepping_apart(self, steps_apart: bool) -> None:
        """Say whether large tensors must be able to step one by one, as they do in backward."""
        self._steps_apart, self.plan = steps_apart, None

    def release(self) -> None:
        if self.plan is not None and not self.plan.was_captured:
            self.plan = None

    def give_up(self, plan: Plan, error: CompileError) -> None:
        self.mode.give_up(error)
        plan.start(None)

    def is_settled(self, plan: Plan, inputs: StepInputs) -> bool:
        return plan.settled == watch.reader().identities(inputs.numbers())

    def _follow_groups(self, plan: Plan, inputs: StepInputs) -> bool:
        """Push the numbers that have changed. False if an option has."""
        if self._numbers.cells:
            self._numbers.take_edits(inputs.groups)
        if plan.settled is None or not self.is_settled(plan, inputs):
            is_usual = plan.checked.are_rescheduled(inputs.groups)
            if not (is_usual or plan.fits_options(inputs, self._nonzero)):
                return False
            plan.settled = None
            were_new = plan.hypers.push(inputs.groups, inputs.settings, is_usual)
            # A scheduler would undo the settling before the next step.
            is_scheduled = were_new and is_usual and not self._numbers.cells
            if not (is_scheduled or (were_new and plan.hypers.is_capturing())):
                plan.settle(inputs)
        return True

    def _covers(self, plan: Plan, inputs: StepInputs, gradients: Gradients) -> bool:
        return plan.covers(gradients.tensors) and not any(
            len(plan.cohort_of[index].slots) > 1
            and wants_rows(self._algorithm, inputs, plan.slots[index], gradients.tensors[index])
            for index in gradients.sparse
        )

    def _catch_up(self, plan: Plan, inputs: StepInputs, wait: bool) -> None:
        """Take up kernels and a tracker that have arrived, and the user's edits of the state."""
        if self.mode.is_building:
            self.plan = None  # an interrupt then leaves no plan, instead of one that stays eager
            self.mode.change_over(wait or cuda.is_any_capturing())
            if self.mode.eager_reason is None:
                plan.start(self._algorithm.name)
            self.plan = plan
        if not plan.buffers.watch.holds(inputs.state):
            cuda.refuse_capture("optimizer.state has been edited")
            plan.take_edits(inputs.state)
        self._start_tracking(plan)

    def _start_tracking(self, plan: Plan) -> None:
        if not isinstance(plan.tracker, Tracker) and self.mode.eager_reason is None:
            native.poll()
            plan.start_tracking()

    def _build(self, inputs: StepInputs, *, all_trainable: bool) -> Plan:
        cuda.refuse_capture("the optimizer's buffers must be built, or its parameters have changed")
        algorithm, mode = self._algorithm, self.mode
        for group in inputs.groups:
            algorithm.check_group(group)
        self.plan = None
        self._numbers.follow_first_group(inputs.groups)
        self._nonzero = {id(g): self._nonzero.get(id(g), set()) for g in inputs.groups}
        with torch.inference_mode(False), torch.no_grad():
            found = arrange(
                algorithm, inputs, self.params, self._nonzero, all_trainable, self._steps_apart
            )
            slots = [slot for members, _ in found.cohorts for slot in members]
            check_overlap(slot for slot in slots if slot.param.grad is not None)
            check_entries(slots, inputs.state)
            if mode.wants_kernels:
                why = _why_eager(found)
                mode.give_up(CompileError(why)) if why else mode.begin(*_kernels(found))
            plan = Plan(found, algorithm, inputs, self.params, mode.wants_kernels, self._on_drop)
            plan.start(None if mode.eager_reason else algorithm.name)
            plan.hypers.cells = self._numbers.attach(plan.cohorts, inputs.groups)
        self.plan = plan
        self._follow_groups(plan, inputs)
        self._start_tracking(plan)
        return plan


def _why_eager(found: Arrangement) -> str | None:
    if missing := private.missing:
        return f"torch {torch.__version__} lacks {', '.join(missing)}"
    reasons = {slots[0].device: kind_of(slots[0].device).why_eager for slots, _ in found.cohorts}
    return next((f"{why}, and a weight is on {at}" for at, why in reasons.items() if why), None)


def _kernels(found: Arrangement) -> tuple[list[KernelSpec], str]:
    """The kernels, and a description of the programs that is equal on all ranks."""
    specs = dict.fromkeys(spec for slots, _ in found.cohorts for spec in needs_of(slots))
    codes = {stage.code for slots, _ in found.cohorts for stage in slots[0].program.stages}
    return list(specs), "".join(sorted(codes))
