"""Owns an optimizer's plan: checks it before each step, updates it, and alone replaces it."""

import contextlib
from collections.abc import Callable

import torch

from compiled_optim._torch import cuda, private
from compiled_optim.devices import kind_of
from compiled_optim.kernels.build_queue import CompileError
from compiled_optim.kernels.loader import KernelSpec

from . import native
from .arrangement import Arrangement, NumbersInUse, arrange
from .compile_mode import Compile, CompileMode
from .gradients import Gradients, read_gradients
from .group_state import GroupKeys
from .inputs import Algorithm, BorrowedParams, StepInputs
from .launches import needs_of
from .outputs import StepOutputs
from .plan import Plan
from .sparse import wants_rows
from .storage.slot import check_overlap, is_trainable
from .storage.state import check_entries
from .storage.tracker import Tracked, Tracker


class Planner:
    """Its callers hold the engine's lock, and have `params` borrowed."""

    def __init__(
        self,
        algorithm: Algorithm,
        compile: Compile,
        params: BorrowedParams,
        group_keys: GroupKeys,
        outputs: StepOutputs,
        on_drop: Callable[..., None],
    ) -> None:
        self._algorithm = algorithm
        self._params = params
        self._group_keys = group_keys
        self._outputs = outputs
        self._on_drop = on_drop
        self._in_use = NumbersInUse()
        self._allows_partial_steps = False
        self.mode = CompileMode(compile, algorithm.name)
        self.plan: Plan | None = None

    def for_step(self, inputs: StepInputs) -> tuple[Plan, Gradients | Tracked]:
        """A current plan, and the gradients. In a usual step Python loops over no tensor."""
        plan = self.plan
        if plan is not None and plan.fits_members(inputs) and plan.hyperparameters.follow(inputs):
            if (tracked := plan.selection.track(inputs.state)) is not None:
                return plan, tracked
            gradients = read_gradients(self._algorithm, inputs, self._params)
            if plan.fits_weights() and self._fits_gradients(plan, inputs, gradients):
                self._catch_up(plan, inputs, wait=False)
                return plan, gradients
        del plan  # its hold on the state would look like another owner's
        gradients = read_gradients(self._algorithm, inputs, self._params)
        return self._build(inputs, all_trainable=False), gradients

    def for_all(self, inputs: StepInputs, wait: bool, known_to_fit: bool) -> Plan:
        """A current plan for every trainable parameter."""
        plan = self.plan if known_to_fit or self.fits(inputs) else None
        if plan is None or any(is_trainable(self._params[index]) for index in plan.without_slot):
            del plan
            plan = self._build(inputs, all_trainable=True)
            if not wait:
                return plan
        self._catch_up(plan, inputs, wait)
        plan.hyperparameters.follow(inputs)
        return plan

    def fits(self, inputs: StepInputs) -> bool:
        """Whether the parameters, their forms and the options are those that the plan is for."""
        plan = self.plan
        return (
            plan is not None
            and plan.fits_members(inputs)
            and plan.hyperparameters.options_fit(inputs)
            and plan.fits_weights()
        )

    def anticipate(self, inputs: StepInputs) -> None:
        """Have the kernels built that a step would need now. What is wrong, that step will say."""
        if not self.mode.wants_kernels:
            return
        with contextlib.suppress(Exception):
            arrangement = arrange(
                self._algorithm, inputs, self._params, NumbersInUse(), all_trainable=True
            )
            if not _why_eager(arrangement):
                self.mode.anticipate(*_kernels_and_description(arrangement))

    def set_compile(self, compile: Compile) -> None:
        self.mode.request(())
        self.mode, self.plan = CompileMode(compile, self._algorithm.name), None

    def allow_partial_steps(self, is_allowed: bool) -> None:
        self._allows_partial_steps, self.plan = is_allowed, None

    def drop_plan(self) -> None:
        self.plan = None

    def fall_back_to_eager(self, plan: Plan, error: CompileError) -> None:
        self.mode.give_up(error)
        plan.start(None)

    def _fits_gradients(self, plan: Plan, inputs: StepInputs, gradients: Gradients) -> bool:
        if not plan.fits_gradients(gradients.tensors):
            return False
        # A table of which only some rows are updated needs a cohort of its own.
        for index in gradients.sparse:
            slot, grad = plan.slots[index], gradients.tensors[index]
            is_alone = len(plan.cohort_of[index].slots) == 1
            if not is_alone and wants_rows(self._algorithm, inputs, slot, grad):
                return False
        return True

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
            plan.take_state_edits(inputs.state)
        self._start_tracking(plan)

    def _start_tracking(self, plan: Plan) -> None:
        if not isinstance(plan.selection.tracker, Tracker) and self.mode.eager_reason is None:
            native.poll()
            plan.start_tracking()

    def _build(self, inputs: StepInputs, *, all_trainable: bool) -> Plan:
        cuda.refuse_capture("the optimizer's buffers must be built, or its parameters have changed")
        for group in inputs.groups:
            self._algorithm.check_group(group)
        self.plan = None
        self._group_keys.follow_first_group(inputs.groups)
        self._in_use.keep_only(inputs.groups)
        with torch.inference_mode(False), torch.no_grad():
            arrangement = self._checked_arrangement(inputs, all_trainable)
            self._get_kernels(arrangement)
            plan = Plan(
                arrangement,
                self._algorithm,
                inputs,
                self._params,
                self._group_keys,
                self._outputs,
                self.mode.wants_kernels,
                self._on_drop,
            )
            plan.start(None if self.mode.eager_reason else self._algorithm.name)
        self.plan = plan
        plan.hyperparameters.follow(inputs)
        self._start_tracking(plan)
        return plan

    def _checked_arrangement(self, inputs: StepInputs, all_trainable: bool) -> Arrangement:
        arrangement = arrange(
            self._algorithm,
            inputs,
            self._params,
            self._in_use,
            all_trainable,
            separate_large=self._allows_partial_steps,
        )
        slots = [slot for members, _ in arrangement.cohorts for slot in members]
        check_overlap(slot for slot in slots if slot.param.grad is not None)
        check_entries(slots, inputs.state)
        return arrangement

    def _get_kernels(self, arrangement: Arrangement) -> None:
        if not self.mode.wants_kernels:
            return
        if reason := _why_eager(arrangement):
            self.mode.give_up(CompileError(reason))
        else:
            self.mode.begin(*_kernels_and_description(arrangement))


def _why_eager(arrangement: Arrangement) -> str | None:
    if private.missing:
        return f"torch {torch.__version__} lacks {', '.join(private.missing)}"
    for slots, _ in arrangement.cohorts:
        if reason := kind_of(slots[0].device).why_eager:
            return f"{reason}, and a weight is on {slots[0].device}"
    return None


def _kernels_and_description(arrangement: Arrangement) -> tuple[list[KernelSpec], str]:
    """The description is of the programs, and is equal on all ranks."""
    cohorts = [slots for slots, _ in arrangement.cohorts]
    specs = dict.fromkeys(spec for slots in cohorts for spec in needs_of(slots))
    codes = {stage.code for slots in cohorts for stage in slots[0].program.stages}
    return list(specs), "".join(sorted(codes))
