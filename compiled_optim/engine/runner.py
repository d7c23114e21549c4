"""The one path of every update, be it eager or compiled, sharded, or a part of a backward pass."""

from collections.abc import Sequence

import torch

from compiled_optim._torch import cuda
from compiled_optim.compiler.operands import WEIGHT

from .cohort import Cohort, run_in_lockstep
from .gradients import Gradients
from .graph_memory import GraphMemory
from .inputs import Algorithm, StepInputs
from .matrices import MatrixWork
from .numbers import Numbers
from .plan import Plan
from .sparse import RowUpdate, densify, list_all, wants_rows
from .storage.sharding import local_part
from .storage.tracker import Tracked


class Runner:
    def __init__(self, algorithm: Algorithm, numbers: Numbers, graph_memory: GraphMemory) -> None:
        self._algorithm, self._numbers, self._graph_memory = algorithm, numbers, graph_memory
        self.launches = 0
        self.matrices = MatrixWork(algorithm.process_group)

    def run(self, plan: Plan, inputs: StepInputs, gradients: Gradients | Tracked) -> None:
        has_own_numbers = plan.hypers.current is not plan.hypers.shared
        try:
            if has_own_numbers:
                plan.read_numbers_from(plan.hypers.current)
            if isinstance(gradients, Gradients):
                self._load_and_launch(plan, inputs, gradients)
            else:  # the tracker has loaded them
                self._launch(plan, inputs, plan.running)
        finally:
            if has_own_numbers:
                plan.read_numbers_from(plan.hypers.shared)

    def _load_and_launch(self, plan: Plan, inputs: StepInputs, gradients: Gradients) -> None:
        """Every gradient is taken before the first write, so a bad one leaves all as it was."""
        # Only a cohort's own kernels would send the numbers, along with their addresses.
        if gradients.sparse or not plan.is_compiled:
            plan.hypers.send()
        plan.select(gradients, inputs.state)
        cohorts = list(plan.running)
        with torch.no_grad():
            try:
                grads = self._densify(plan, inputs, gradients, cohorts)
                for cohort in cohorts:
                    cohort.load(grads)
                self._launch(plan, inputs, cohorts)
                for cohort in cohorts:
                    cohort.write_back()
            finally:
                for cohort in cohorts:
                    cohort.close()
        if self._algorithm.target == WEIGHT:
            plan.bump_versions()

    def _launch(self, plan: Plan, inputs: StepInputs, cohorts: Sequence[Cohort]) -> None:
        for cohort in cohorts:
            is_capturing = plan.hypers.is_captured and cuda.is_capturing(cohort.device)
            used = cohort.passes.open(is_capturing)
            self.launches += cohort.passes.launches
            if is_capturing:
                plan.was_captured = True
                self._numbers.are_live |= self._graph_memory.lent is None
                # Holding a weight's memory also keeps it from being moved.
                weights = [slot.param.detach() for slot in cohort.slots]
                self._graph_memory.keep(plan, cohort.passes, used, weights)
        if not plan.batches:
            return run_in_lockstep(cohorts)
        batches = {cohort.batch: cohort.passes.statuses for cohort in cohorts if cohort.batch}
        with self.matrices.step(batches, inputs.groups, self._graph_memory.lent):
            run_in_lockstep(cohorts)

    def _densify(
        self, plan: Plan, inputs: StepInputs, gradients: Gradients, cohorts: list[Cohort]
    ) -> dict[int, torch.Tensor]:
        """Local, dense gradients. A table of which few rows change is replaced in `cohorts`."""
        if not (plan.converts_gradients or gradients.sparse):
            return gradients.tensors
        grads = dict(gradients.tensors)
        for index in grads.keys() - gradients.sparse:
            slot = plan.slots[index]
            grad = local_part(grads[index], slot.param)
            grads[index] = list_all(grad) if slot.program.reads_listing else grad
        for index in gradients.sparse:
            table, slot = plan.cohort_of[index], plan.slots[index]
            if len(table.slots) == 1 and wants_rows(self._algorithm, inputs, slot, grads[index]):
                cohorts[cohorts.index(table)] = RowUpdate(table, grads[index])
            else:
                grads[index] = densify(grads[index], table.program.reads_listing)
        return grads
