"""What an optimizer calls. A `Planner` keeps the plan current, and a `Runner` steps on it."""

import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch import cuda, private
from compiled_optim.compiler.operands import hyper_ref
from compiled_optim.kernels.build_queue import CompileError

from . import forks, matrices
from .arrangement import program_for
from .compile_mode import Compile
from .gradients import Gradients
from .graph_memory import GraphMemory
from .inputs import Algorithm, StepInputs
from .numbers import Numbers
from .plan import Plan
from .planner import Planner
from .runner import Runner
from .storage.hypers import Group
from .storage.slot import can_be_trained, is_trainable
from .storage.state import initial_entry
from .storage.tracker import Tracked

Read = Callable[[Sequence[Group]], Any]


class Engine:
    def __init__(self, algorithm: Algorithm, compile: Compile) -> None:
        self.algorithm = algorithm
        numbers, graph_memory = Numbers(), GraphMemory()
        self.planner = Planner(algorithm, compile, numbers, partial(_release, weakref.ref(self)))
        self._runner = Runner(algorithm, numbers, graph_memory)
        self.carry, self.carried, self.numbers = numbers.carry, numbers.carried, numbers.is_count
        self.follow_first_group = numbers.follow_first_group
        self.lending_to_graph, self.set_compile = graph_memory.lending, self.planner.set_compile
        # Kernels run without the GIL, so whoever replaces their memory or tables holds this.
        self.lock = threading.RLock()
        forks.owners.add(self)
        self._numbers, self._graph_memory = numbers, graph_memory
        self._graph_cells: list[tuple[Tensor, Read]] = []

    def cell_for_users_graph(self, read: Read, groups: Sequence[Group], like: Tensor) -> Tensor:
        """Memory that holds `read(groups)` now, and again whenever the user's graphs are synced."""
        with cuda.outside_capture(like.device), torch.inference_mode(False):
            cell = torch.full_like(like, read(groups))
        self._graph_cells.append((cell, read))
        return cell

    def cell_of(self, name: str) -> Tensor | None:
        """The memory of a number that the groups list a copy of, for a graph to read."""
        return next((cell.tensor for cell in self._numbers.cells if cell.name == name), None)

    def number_as_read(self, name: str, group: int, device: torch.device) -> Tensor:
        """The memory from which the last step's kernels read a group's number."""
        assert self.planner.plan is not None
        return self.planner.plan.hypers.current.rows[device][hyper_ref(name)][group]

    @property
    def compiled(self) -> bool:
        return self.planner.mode.eager_reason is None

    @property
    def is_in_users_graph(self) -> bool:
        """Whether a capture is under way that is not this package's."""
        return self._graph_memory.lent is None and cuda.is_any_capturing()

    @property
    def launches(self) -> int:
        """How many of Inductor's kernels all steps so far have launched."""
        return self._runner.launches

    def step(self, inputs: StepInputs) -> None:
        refuse_tracing()
        with self.lock, self.planner.params.borrow(inputs.groups):
            plan, gradients = self.planner.for_step(inputs)
            self._begin(plan, inputs)
            self._update(plan, inputs, gradients)

    def begin(self, inputs: StepInputs) -> Plan:
        """Open a step whose gradients come a few at a time, each by a call of `update`."""
        with self.lock:
            self._begin(plan := self.prepare(inputs), inputs)
            return plan

    def update(self, plan: Plan, inputs: StepInputs, lists: list[Group], given: Gradients) -> None:
        """`lists` has the parameters as they were when the step began."""
        with self.lock, self.planner.params.borrow(lists):
            self._update(plan, inputs, given)

    def prepare(self, inputs: StepInputs, wait: bool = False, known_to_fit: bool = False) -> Plan:
        """Have a plan for every trainable parameter, with current floats. No value changes.

        `wait` ends a build in the background.
        """
        refuse_tracing()
        with self.lock, self.planner.params.borrow(inputs.groups):
            plan = self.planner.for_all(inputs, wait, known_to_fit)
            plan.hypers.send()
            return plan

    def fits(self, inputs: StepInputs) -> bool:
        with self.lock, self.planner.params.borrow(inputs.groups):
            return self.planner.fits(inputs)

    def anticipate(self, inputs: StepInputs) -> None:
        with self.lock, self.planner.params.borrow(inputs.groups):
            self.planner.anticipate(inputs)

    def adopt_loaded(self, inputs: StepInputs, push: bool) -> set[int]:
        """Copy loaded state into the plan's buffers, if it has them. Return those tensors' ids."""
        with self.lock, self.planner.params.borrow(inputs.groups):
            return self.planner.adopt_loaded(inputs, push)

    def fingerprint(self, inputs: StepInputs, known_to_fit: bool = False) -> list[object]:
        """Prepare, and return what a graph would freeze of the engine. Compare it with `==`."""
        plan = self.prepare(inputs, wait=True, known_to_fit=known_to_fit)
        live = [(cell, tensor.data_ptr()) for cell, tensor in plan.hypers.tensors.items()]
        asked = [batch.follow_group(inputs.groups) for batch in plan.batches if batch.reads_group]
        return [plan.identity, self.compiled, live, asked]

    def settled_plan(self, inputs: StepInputs) -> object:
        """The first part of the fingerprint, if the devices have these very floats already."""
        if (plan := self.planner.plan) is None or plan.hypers.tensors or not plan.hypers.is_sent():
            return None
        return self.planner.is_settled(plan, inputs) and plan.identity

    def push_between_steps(self, inputs: StepInputs) -> None:
        """Send the groups' numbers to the devices, also for the user's own graphs."""
        refuse_tracing()
        with self.lock:
            if (plan := self.planner.plan) is not None and self.planner.push(plan, inputs):
                plan.sync_graphs()
                for cell, read in self._graph_cells:
                    cell.fill_(read(inputs.groups))

    def can_replay(self, lent: Sequence[object] | None = None, steps: int = 1) -> bool:
        """Whether a graph that has been `lent` this, or a new one of so many `steps`, may run now.

        If not, work is due that no graph holds, and the steps must be taken without one.
        """
        plan = self.planner.plan
        return not (plan and plan.batches) or matrices.can_replay(plan.batches, lent, steps)

    def after_replay(self, inputs: StepInputs, lent: Sequence[object] = ()) -> None:
        """A graph has run: list the groups' new numbers, and do the work that is now due."""
        with self.lock:
            self.planner.after_step(inputs)
            if steps := matrices.steps_in(lent):
                with self.planner.params.borrow(inputs.groups):
                    self._runner.matrices.finish(steps)

    def release(self) -> None:
        with self.lock:
            self.planner.release()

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
        if self.fits(inputs) and (plan := self.planner.plan):
            programs = [cohort.program for cohort in plan.cohorts]
        else:
            members = ((g, p) for g in inputs.groups for p in filter(is_trainable, g["params"]))
            programs = [
                program_for(self.algorithm, inputs, *member, nonzero=True) for member in members
            ]
        takes_sum = any(program.exchanges for program in programs)
        return f"{self.algorithm.name}'s sum over tensors" if takes_sum else None

    def _begin(self, plan: Plan, inputs: StepInputs) -> None:
        self.planner.mode.ranks.steps += 1
        plan.hypers.open(self._graph_memory.lent is not None, inputs.arguments, self.carried)

    def _update(self, plan: Plan, inputs: StepInputs, gradients: Gradients | Tracked) -> None:
        try:
            self._runner.run(plan, inputs, gradients)
        except CompileError as error:
            # The rows of a sparse gradient need one more kernel. Nothing has been written.
            self.planner.give_up(plan, error)
            self._runner.run(plan, inputs, gradients)
        if not (isinstance(gradients, Gradients) and gradients.is_partial):
            self.planner.after_step(inputs)


def _release(reference: weakref.ref[Any], _: object) -> None:
    """A large tensor of the state has been dropped, and only the plan still holds its memory."""
    engine = reference()
    # Whoever holds the lock, in this thread or another, is using the plan.
    if engine and not engine.lock._is_owned() and engine.lock.acquire(blocking=False):
        try:
            engine.planner.release()
        finally:
            engine.lock.release()


def refuse_tracing() -> None:
    if (mode := private.tracing_mode()) is not None:
        raise RuntimeError(
            f"the optimizer cannot work under {type(mode).__name__}, as it writes to real memory "
            "by address: use torch.optim's to trace a step or to estimate its memory"
        )
