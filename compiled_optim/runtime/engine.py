"""Runs an optimizer's steps, and keeps its plan current."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from .._torch import cuda, private
from ..backends.kernels import KernelSpec
from ..backends.orders import CompileError
from ..compiler.operands import WEIGHT
from ..storage.hypers import Group
from ..storage.sharding import local_part
from ..storage.slot import can_be_trained, check_overlap, is_large, is_trainable, parameter_name
from ..storage.state import check_entries, initial_entry
from ..storage.tracker import Outcome
from ..storage.watch import Contents
from . import forks, group_numbers, native
from .cohort import Cohort, run_in_lockstep
from .compile_mode import Compile, Mode
from .inputs import Algorithm, StepInputs
from .launches import needs_of
from .passes import Grads
from .plan import Plan
from .planner import Draft, Nonzero, draft, program_for
from .sparse import RowUpdate, densify, list_all, lists_few_rows

_get_grad = attrgetter("grad")


class Engine:
    def __init__(self, algorithm: Algorithm, compile: Compile) -> None:
        self.algorithm = algorithm
        self.mode = Mode(compile, algorithm.name)
        self.plan: Plan | None = None
        self.nonzero: Nonzero = {}
        # Whether large tensors must be able to step one by one, during backward.
        self.apart = False
        # Whether the parameters hold other values for a while, which a step would train.
        self.are_weights_lent = False
        # Numbers that a step leaves for the next one, or for the user.
        self.carried: dict[str, Tensor] = {}
        # The numbers that rules keep in the groups, and whether each is a count.
        self.numbers: dict[str, bool] = {}
        # A CUDA graph may go on using these, so their memory is not handed back.
        self._captured: list[object] = []
        # The group that listed the numbers of the whole optimizer last, and their names.
        self._first_group: tuple[Group, list[str]] = {}, []
        # Kernels run without the GIL, so whoever replaces their memory or tables holds this.
        self.lock = threading.RLock()
        forks.register(self)
        # How many of Inductor's kernels all steps so far have launched.
        self.launches = 0

    @property
    def compiled(self) -> bool:
        return self.mode.eager_reason is None

    def set_compile(self, compile: Compile) -> None:
        self.mode.order(())
        self.mode, self.plan = Mode(compile, self.algorithm.name), None

    def carry(self, name: str) -> Tensor:
        if name not in self.carried:
            with torch.inference_mode(False):
                self.carried[name] = torch.zeros((), dtype=torch.float64, device="cpu")
        return self.carried[name]

    def fill_state(self, inputs: StepInputs) -> None:
        """Show all state as it is before the first update."""
        for group in inputs.groups:
            for param in filter(can_be_trained, group["params"]):
                program = program_for(self.algorithm, inputs, group, param)
                inputs.state[param] = initial_entry(param.detach(), program)

    def needs_all_gradients(self, inputs: StepInputs) -> str | None:
        """What, if anything, stops a tensor from being updated before the others have gradients."""
        if inputs.needs_all_gradients:
            return inputs.needs_all_gradients
        if self.plan is not None and self.fits(inputs):
            programs = [cohort.program for cohort in self.plan.cohorts]
        else:
            members = ((g, p) for g in inputs.groups for p in filter(is_trainable, g["params"]))
            programs = [
                program_for(self.algorithm, inputs, *member, nonzero=True) for member in members
            ]
        takes_sum = any(program.exchanges for program in programs)
        return f"{self.algorithm.name}'s sum over tensors" if takes_sum else None

    def anticipate(self, inputs: StepInputs) -> None:
        """Have the kernels built that a step would need now. What is wrong, that step will say."""
        if self.mode.wants_kernels:
            with contextlib.suppress(Exception):
                layout = draft(self.algorithm, inputs, {}, all_trainable=True, apart=False)
                self.mode.anticipate(_needs(layout), _programs(layout))

    def check_ready(self) -> None:
        if self.are_weights_lent:
            raise RuntimeError("a step inside `with optimizer.ema_weights()` would be lost")

    def step(self, inputs: StepInputs) -> None:
        refuse_tracing()
        with self.lock:
            if not self._step_if_usual(inputs):
                with torch.no_grad():
                    self._step(inputs)

    def prepare(self, inputs: StepInputs, wait: bool = False, known_to_fit: bool = False) -> Plan:
        """Have a plan for every trainable parameter, with current floats. No value changes.

        `wait` ends a build in the background.
        """
        refuse_tracing()
        with self.lock:
            plan = self.plan if known_to_fit or self.fits(inputs) else None
            is_new = plan is None or any(map(is_trainable, plan.outsiders))
            if plan is None or is_new:
                del plan
                plan = self._build(inputs, all_trainable=True)
            if self.mode.is_building and (wait or not is_new):
                self._change_over(wait or _is_capturing())
            self._synchronise(inputs)
            return plan

    def fingerprint(self, inputs: StepInputs, known_to_fit: bool = False) -> list[object]:
        """Prepare, and return what a graph would freeze of the engine. Compare it with `==`."""
        plan = self.prepare(inputs, wait=True, known_to_fit=known_to_fit)
        live = [(cell, tensor.data_ptr()) for cell, tensor in plan.hypers.tensors.items()]
        return [plan.identity, self.compiled, live]

    @contextlib.contextmanager
    def lending_to_graph(self) -> Iterator[list[object]]:
        """Whoever holds the graph of this block also holds the memory that it uses."""
        kept, self._captured = self._captured, []
        try:
            yield self._captured
        finally:
            self._captured = kept

    def adopt_loaded(self, inputs: StepInputs, push: bool) -> set[int]:
        """Copy loaded state into the plan's buffers, if it has them. Return those tensors' ids."""
        plan = self.plan
        if plan is None or not self.fits(inputs._replace(transforms=plan.transforms)):
            self.plan = None
            return set()
        plan.take_edits(inputs.state, in_place=True)
        if push:
            self.push(inputs)
        if not plan.covers([bool(inputs.state.get(p)) and can_be_trained(p) for p in plan.params]):
            self.plan = None
        return plan.buffers._ids

    def after_replay(self, inputs: StepInputs) -> None:
        """A graph that holds a step has run: tell autograd that the weights have changed."""
        torch.autograd.graph.increment_version(inputs.params())

    def release(self) -> None:
        with self.lock:
            if self.plan is not None and not self.plan.was_captured:
                self.plan = None

    def follow_first_group(self, groups: Sequence[Group]) -> None:
        group_numbers.hand_over(*self._first_group, groups)

    def fits(self, inputs: StepInputs) -> bool:
        return self.plan is not None and self.plan.fits(inputs, self.nonzero)

    def push(self, inputs: StepInputs) -> None:
        if self.plan is not None:
            self.plan.settled = None
            if replaced := group_numbers.replaced(self.plan.numbers, inputs.groups):
                _refuse_capture(f"a group's {replaced[0].name!r} has been replaced")
                group_numbers.adopt(replaced, inputs.groups)
            self.plan.hypers.push(inputs.groups, inputs.settings)

    def push_between_steps(self, inputs: StepInputs) -> None:
        refuse_tracing()
        with self.lock:
            self.push(inputs)

    def begin(self, inputs: StepInputs) -> None:
        """Open a step: write its own numbers on the devices."""
        assert self.plan is not None
        self.check_ready()
        self.mode.count_step()
        self.plan.hypers.write(inputs.arguments, self.carried)

    def update(self, inputs: StepInputs, grads: list[Any], sparse: list[int]) -> None:
        """Update every tensor that has a gradient in `grads`, which go by index."""
        plan = self.plan
        assert plan is not None
        plan.select(grads, inputs.state)
        if plan.is_distributed:
            for param_index, slot in plan.slots.items():
                if grads[param_index] is not None and param_index not in sparse:
                    grads[param_index] = local_part(grads[param_index], slot.param)
        cohorts = list(plan.running)
        for cohort in cohorts:
            for param_index in (
                (s.param_index for s in cohort.slots) if cohort.program.reads_listing else ()
            ):
                if grads[param_index] is not None and param_index not in sparse:
                    grads[param_index] = list_all(grads[param_index])
        for param_index in sparse:
            table = plan.cohort_of[param_index]
            if self._wants_rows(inputs, param_index, grads[param_index]) and len(table.slots) == 1:
                cohorts[cohorts.index(table)] = RowUpdate(table, grads[param_index])
            else:
                grads[param_index] = densify(grads[param_index], table.program.reads_listing)
        self._load_and_run(cohorts, grads)
        if self.algorithm.target == WEIGHT:
            plan.bump_versions()
        if self.compiled:
            native.poll()
            plan.start_tracking()

    def update_one(self, inputs: StepInputs, param_index: int, grad: Tensor) -> None:
        """Update a tensor that has a cohort to itself, from a dense gradient."""
        assert self.plan is not None
        slot = self.plan.slots[param_index]
        self.plan.buffers.show(inputs.state, [slot])
        grad = list_all(grad) if slot.program.reads_listing else grad
        self._load_and_run([self.plan.cohort_of[param_index]], {param_index: grad})
        torch.autograd.graph.increment_version(slot.param)

    def check_layouts(self, inputs: StepInputs, grads: Sequence[Any]) -> list[int]:
        """Refuse the layouts that the rule cannot take, and return the indices of sparse ones."""
        if {grad.layout for grad in grads if grad is not None} <= {torch.strided}:
            return []
        sparse = []
        for param_index, (index, place) in enumerate(inputs.places()):
            grad, group = grads[param_index], inputs.groups[index]
            if grad is None or grad.layout == torch.strided:
                continue
            if not grad.is_sparse or (
                self.algorithm.sparse_support(group) == "refused"
                and not program_for(
                    self.algorithm, inputs, group, group["params"][place]
                ).reads_listing
            ):
                raise RuntimeError(
                    f"{parameter_name(group, index, place)} has a sparse gradient ({grad.layout}), "
                    f"which {self.algorithm.name} does not support{self.algorithm.sparse_advice}"
                )
            sparse.append(param_index)
        return sparse

    def _step(self, inputs: StepInputs) -> None:
        fits = self.fits(inputs)
        params = self.plan.params if self.plan and fits else inputs.params()
        grads = list(map(_get_grad, params))
        sparse = self.check_layouts(inputs, grads)
        if not (fits and self._covers(inputs, grads, sparse)):
            self._build(inputs, all_trainable=False)
        elif self.mode.is_building:
            self._change_over(wait=_is_capturing())
        self._synchronise(inputs)
        self.begin(inputs)
        self.update(inputs, grads, sparse)

    def _step_if_usual(self, inputs: StepInputs) -> bool:
        """The whole step, with no loop over tensors in Python; or nothing, and False."""
        plan = self.plan
        if plan is None or (tracker := plan.tracker) is None:
            return False
        if not (plan.fits_members(inputs) and plan.buffers.unchanged(inputs.state)):
            return False
        numbers = [*inputs.groups, [*inputs.settings.values()]]
        if not (plan.settled and plan.settled.hold(numbers)):
            if _is_capturing() or not plan.fits_groups(inputs, self.nonzero):
                return False
            self.push(inputs)
            # A list, as of betas, can change with nothing in its group being replaced.
            if plan.hypers.are_immutable:
                plan.settled = Contents(numbers)
        try:
            if (outcome := tracker.take()) == Outcome.UNUSUAL:
                return False
            plan.select_tracked(inputs.state, outcome == Outcome.MOVED)
            self._open(plan.running)
            self.begin(inputs)
            run_in_lockstep(plan.running)
        except CompileError:
            return False
        finally:
            tracker.release()
        return True

    def _load_and_run(self, cohorts: Sequence[Cohort], grads: Grads) -> None:
        """Every gradient is taken before the first write, so a bad one leaves all as it was."""
        assert self.plan is not None
        try:
            for cohort in cohorts:
                cohort.load(grads)
            self._open(cohorts)
            run_in_lockstep(cohorts)
        except CompileError as error:
            # These gradients lie in a way that needs one more kernel.
            self.mode.give_up(error)
            self.plan.start(None)
            for cohort in cohorts:
                cohort.start(None, {})
            self._load_and_run(cohorts, grads)
        finally:
            for cohort in cohorts:
                cohort.close()

    def _open(self, cohorts: Sequence[Cohort]) -> None:
        for cohort in cohorts:
            is_capturing = cuda.is_capturing(cohort.device)
            used = cohort.passes.open(is_capturing)
            self.launches += cohort.passes.launches
            if is_capturing:
                assert self.plan is not None
                self.plan.was_captured = True
                # Holding a weight's memory also keeps it from being moved.
                weights = [slot.param.detach() for slot in cohort.slots]
                self._captured.append((self.plan, cohort.passes, used, weights))

    def _synchronise(self, inputs: StepInputs) -> None:
        """Bring the state and the floats on the devices up to date."""
        assert self.plan is not None
        if not self.plan.buffers.unchanged(inputs.state):
            _refuse_capture("optimizer.state has been edited")
            self.plan.take_edits(inputs.state)
        self.push(inputs)

    def _covers(self, inputs: StepInputs, grads: list[Any], sparse: list[int]) -> bool:
        plan = self.plan
        assert plan is not None
        if any(param.grad is not None for param in plan.outsiders) or plan.would_narrow(grads):
            return False
        return not any(
            self._wants_rows(inputs, param_index, grads[param_index])
            and len(plan.cohort_of[param_index].slots) > 1
            for param_index in sparse
        )

    def _wants_rows(self, inputs: StepInputs, param_index: int, grad: Tensor) -> bool:
        assert self.plan is not None
        slot = self.plan.slots[param_index]
        return (
            inputs.rows_suffice
            and not self.apart
            and is_large(slot.param)
            and self.plan.cohort_of[param_index].sharding is None
            and self.algorithm.sparse_support(inputs.groups[slot.group]) == "rows"
            and not grad.is_complex()
            and lists_few_rows(grad)
        )

    def _change_over(self, wait: bool) -> None:
        assert self.plan is not None
        # An interrupt then leaves no plan, instead of one that stays eager.
        plan, self.plan = self.plan, None
        self.mode.change_over(wait)
        if self.compiled:
            plan.start(self.algorithm.name)
        self.plan = plan

    def _build(self, inputs: StepInputs, *, all_trainable: bool) -> Plan:
        _refuse_capture("the optimizer's buffers must be built, or its parameters have changed")
        for group in inputs.groups:
            self.algorithm.check_group(group)
        # The old plan's hold on the state would look like another owner's.
        self.plan = None
        self.follow_first_group(inputs.groups)
        self.nonzero = {id(g): self.nonzero[id(g)] for g in inputs.groups if id(g) in self.nonzero}
        with torch.inference_mode(False), torch.no_grad():
            layout = draft(
                self.algorithm, inputs, self.nonzero, all_trainable=all_trainable, apart=self.apart
            )
            slots = [slot for members, _ in layout.cohorts for slot in members]
            check_overlap(slot for slot in slots if slot.param.grad is not None)
            check_entries(slots, inputs.state)
            if self.mode.wants_kernels:
                self.mode.begin(_needs(layout), _programs(layout))
            plan = Plan(layout, self.algorithm, inputs)
            plan.start(self.algorithm.name if self.compiled else None)
            for name in {*self.carried, *plan.carries} if plan.devices else ():
                number = self.carry(name).to(plan.devices[0], non_blocking=self.carry(name).is_cpu)
                # It lives where the program writes it, if that does.
                buffer = plan.carries.get(name)
                self.carried[name] = number if buffer is None else buffer.copy_(number)
            self.numbers.update({each.name: each.spec.is_count for each in plan.numbers})
        names = [*dict.fromkeys([*self._first_group[1], *plan.hypers.shared])]
        self._first_group = (inputs.groups[0] if inputs.groups and names else {}), names
        self.plan = plan
        return plan


def _needs(layout: Draft) -> list[KernelSpec]:
    return list(dict.fromkeys(need for slots, _ in layout.cohorts for need in needs_of(slots)))


def _programs(layout: Draft) -> str:
    codes = {stage.code for slots, _ in layout.cohorts for stage in slots[0].program.stages}
    return "".join(sorted(codes))


def refuse_tracing() -> None:
    if (mode := private.tracing_mode()) is not None:
        raise RuntimeError(
            f"the optimizer cannot work under {type(mode).__name__}, as it writes to real memory "
            "by address: use torch.optim's to trace a step or to estimate its memory"
        )


def _is_capturing() -> bool:
    return cuda.is_any_capturing()


def _refuse_capture(reason: str) -> None:
    if _is_capturing():
        raise RuntimeError(
            f"{reason}, which cannot be dealt with during CUDA graph capture: "
            "call optimizer.prepare(), or take one ordinary step, before capturing"
        )
