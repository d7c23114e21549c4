"""What an optimizer calls. A `Planner` keeps the plan current, and a `Runner` steps on it."""

import threading
import weakref
from collections.abc import Hashable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compiled_optim._torch import cuda, private
from compiled_optim.compiler.operands import hyper_ref
from compiled_optim.kernels.build_queue import CompileError

from . import forks, matrices
from .arrangement import program_for
from .compile_mode import Compile, CompileMode
from .gradients import Gradients
from .graph_memory import CapturedSteps, GraphMemory
from .group_state import GroupKeys
from .hyperparameters import ReadScalar
from .inputs import Algorithm, BorrowedParams, StepInputs
from .outputs import StepOutputs
from .plan import Plan
from .planner import Planner
from .runner import Runner
from .storage.slot import can_be_trained, is_trainable
from .storage.state import initial_entry
from .storage.tracker import Tracked


class Fingerprint(NamedTuple):
    """What a graph freezes of an engine. The graph is valid as long as this stays equal."""

    plan_identity: object
    is_compiled: bool
    tensor_addresses: list[tuple[int, int]]
    matrix_options: list[list[Any]]


class Engine:
    def __init__(self, algorithm: Algorithm, compile: Compile) -> None:
        self.algorithm = algorithm
        self.outputs = StepOutputs()
        self.group_keys = GroupKeys()
        self._params = BorrowedParams()
        self._graph_memory = GraphMemory()
        on_drop = partial(_release_unless_busy, weakref.ref(self))
        self._planner = Planner(
            algorithm, compile, self._params, self.group_keys, self.outputs, on_drop
        )
        self._runner = Runner(algorithm, self._graph_memory)
        # Kernels run without the GIL, so whoever replaces their memory or tables holds this.
        self.lock = threading.RLock()
        forks.renew_lock_in_child(self)

    @property
    def plan(self) -> Plan | None:
        return self._planner.plan

    @property
    def mode(self) -> CompileMode:
        return self._planner.mode

    @property
    def compiled(self) -> bool:
        return self._planner.mode.eager_reason is None

    @property
    def launches(self) -> int:
        """How many of Inductor's kernels all steps so far have launched."""
        return self._runner.launches

    # Steps

    def step(self, inputs: StepInputs) -> None:
        refuse_tracing()
        with self.lock, self._params.borrow(inputs.groups):
            plan, gradients = self._planner.for_step(inputs)
            self._open(plan, inputs)
            self._run(plan, inputs, gradients)
            self._close(plan, inputs)

    def open_partial_step(self, inputs: StepInputs) -> Plan:
        """For a `PartialStep`, whose gradients come a few at a time."""
        with self.lock:
            plan = self.prepare(inputs)
            self._open(plan, inputs)
            return plan

    def continue_partial_step(
        self, plan: Plan, inputs: StepInputs, params: list[Tensor], gradients: Gradients
    ) -> None:
        """`params` has the parameters as they were when the step was opened."""
        with self.lock, self._params.borrow([{"params": params}]):
            self._run(plan, inputs, gradients)
            if not gradients.is_partial:
                self._close(plan, inputs)

    def _open(self, plan: Plan, inputs: StepInputs) -> None:
        self._planner.mode.count_step()
        is_ours = self._graph_memory.capture is not None
        plan.hyperparameters.open_step(inputs.arguments, self.outputs.by_name, is_ours)

    def _run(self, plan: Plan, inputs: StepInputs, gradients: Gradients | Tracked) -> None:
        try:
            self._runner.run(plan, inputs, gradients)
        except CompileError as error:
            # The rows of a sparse gradient need one more kernel. Nothing has been written.
            self._planner.fall_back_to_eager(plan, error)
            self._runner.run(plan, inputs, gradients)

    def _close(self, plan: Plan, inputs: StepInputs) -> None:
        """Show in the groups what a step or a replay has left there. A capture has left nothing."""
        if not plan.group_state.cells:
            return
        if plan.group_state.has_user_graph or not cuda.is_any_capturing():
            plan.hyperparameters.publish_state(inputs)

    # What the last step has read, for work that follows it in ordinary torch operations

    def group_state_cell(self, name: str) -> Tensor | None:
        """The memory of a number that the rule keeps, of which the groups have only a copy."""
        cells = self.plan.group_state.cells if self.plan else ()
        return next((cell.tensor for cell in cells if cell.name == name), None)

    def hyperparameter_cell(self, name: str, group: int, device: torch.device) -> Tensor:
        """The memory from which the kernels have read one of a group's numbers."""
        assert self.plan is not None
        return self.plan.tables.current.rows[device][hyper_ref(name)][group]

    def scalar(self, key: Hashable, read: ReadScalar, value: float, like: Tensor) -> Tensor:
        """See `Hyperparameters.scalar`."""
        if (plan := self.plan) is None:  # released since the step, so no graph has captured it
            return torch.full_like(like, value)
        return plan.hyperparameters.scalar(key, read, value, like.dtype, like.device)

    # Between steps

    def prepare(self, inputs: StepInputs, wait: bool = False, known_to_fit: bool = False) -> Plan:
        """Have a plan for every trainable parameter, with current floats. No value changes.

        `wait` ends a build in the background.
        """
        refuse_tracing()
        with self.lock, self._params.borrow(inputs.groups):
            plan = self._planner.for_all(inputs, wait, known_to_fit)
            plan.tables.flush()
            return plan

    def fits(self, inputs: StepInputs) -> bool:
        with self.lock, self._params.borrow(inputs.groups):
            return self._planner.fits(inputs)

    def anticipate(self, inputs: StepInputs) -> None:
        """Start building the kernels that a step would need."""
        with self.lock, self._params.borrow(inputs.groups):
            self._planner.anticipate(inputs)

    def set_compile(self, compile: Compile) -> None:
        self._planner.set_compile(compile)

    def allow_partial_steps(self, is_allowed: bool) -> None:
        """Say whether large tensors must be able to step one by one, as they do in backward."""
        self._planner.allow_partial_steps(is_allowed)

    def release(self) -> None:
        """Drop the plan, unless a graph uses its memory."""
        with self.lock:
            if self.plan is not None and not self.plan.was_captured:
                self._planner.drop_plan()

    def fill_state(self, inputs: StepInputs) -> None:
        """Show all state as it is before the first update."""
        for group in inputs.groups:
            for param in filter(can_be_trained, group["params"]):
                program = program_for(self.algorithm, inputs, group, param)
                inputs.state[param] = initial_entry(param.detach(), program)

    def adopt_loaded(self, inputs: StepInputs, send_numbers: bool) -> set[int]:
        """Copy loaded state into the plan's buffers, if it has them. Return those tensors' ids."""
        with self.lock, self._params.borrow(inputs.groups):
            self.group_keys.follow_first_group(inputs.groups)
            plan = self.plan
            if plan is None or not self._planner.fits(inputs._replace(transforms=plan.transforms)):
                self._planner.drop_plan()
                return set()
            plan.take_state_edits(inputs.state, in_place=True)
            if send_numbers:
                _send_numbers(plan, inputs)
            if not plan.fits_state(inputs.state):
                self._planner.drop_plan()
            return plan.buffers.shown_ids()

    def needs_all_gradients(self, inputs: StepInputs) -> str | None:
        """What, if anything, stops a tensor from being updated before the others have gradients."""
        if inputs.needs_all_gradients:
            return inputs.needs_all_gradients
        if self.fits(inputs) and self.plan:
            programs = [cohort.program for cohort in self.plan.cohorts]
        else:
            programs = [
                program_for(self.algorithm, inputs, group, param, nonzero=True)
                for group in inputs.groups
                for param in filter(is_trainable, group["params"])
            ]
        takes_sum = any(program.exchanges for program in programs)
        return f"{self.algorithm.name}'s sum over tensors" if takes_sum else None

    # Graphs

    def sync_user_graphs(self, inputs: StepInputs) -> None:
        """Send the groups' numbers to the devices, also for the user's own graphs."""
        refuse_tracing()
        with self.lock:
            if self.plan is not None and _send_numbers(self.plan, inputs):
                self.plan.hyperparameters.sync_user_graphs(inputs.groups)

    def capturing(self) -> AbstractContextManager[CapturedSteps]:
        """A block in which any capture is this package's."""
        return self._graph_memory.capturing()

    def fingerprint(self, inputs: StepInputs, known_to_fit: bool = False) -> Fingerprint:
        """This prepares first."""
        plan = self.prepare(inputs, wait=True, known_to_fit=known_to_fit)
        options = [reader.answers_for(inputs.groups) for reader in plan.group_readers]
        addresses = plan.hyperparameters.tensor_addresses()
        return Fingerprint(plan.identity, self.compiled, addresses, options)

    def is_ready_to_replay(self, inputs: StepInputs, fingerprint: Fingerprint) -> bool:
        """A quick yes, for a caller who knows that the parameters and the state are unchanged."""
        plan = self._planner.plan
        if plan is None or plan.identity is not fingerprint.plan_identity:
            return False
        return plan.hyperparameters.are_on_devices(inputs)

    def can_replay(self, captured: CapturedSteps | None, steps: int) -> bool:
        """Whether that graph, or else a new one of so many `steps`, may run now.

        If not, work is due that no graph holds, and the steps must be taken without one.
        """
        plan = self._planner.plan
        if plan is None or not plan.batches:
            return True
        if captured is None:
            return matrices.can_replay([matrices.expected_step(plan.batches)] * steps)
        return matrices.can_replay(captured.periodic)

    def after_replay(self, inputs: StepInputs, captured: CapturedSteps) -> None:
        """A graph has run: show the groups' new numbers, and do the work that is now due."""
        with self.lock:
            plan = self._planner.plan
            assert plan is not None
            self._close(plan, inputs)
            if captured.periodic:
                with self._params.borrow(inputs.groups):
                    self._runner.finish_replay(plan, inputs, captured)


def _send_numbers(plan: Plan, inputs: StepInputs) -> bool:
    """False if that cannot be done now."""
    if len(inputs.groups) != len(plan.group_lengths) or plan.tables.is_capturing():
        return False
    plan.hyperparameters.send(inputs)
    return True


def _release_unless_busy(reference: weakref.ref[Any], _: object) -> None:
    """A large tensor of the state has been dropped, and only the plan still holds its memory."""
    engine = reference()
    # Whoever holds the lock, in this thread or another, is using the plan.
    if engine and not engine.lock._is_owned() and engine.lock.acquire(blocking=False):
        try:
            engine.release()
        finally:
            engine.lock.release()


def refuse_tracing() -> None:
    if (mode := private.tracing_mode()) is not None:
        raise RuntimeError(
            f"the optimizer cannot work under {type(mode).__name__}, as it writes to real memory "
            "by address: use torch.optim's to trace a step or to estimate its memory"
        )
