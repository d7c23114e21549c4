"""The one path of every update, be it eager or compiled, sharded, or a part of a backward pass."""

from collections.abc import Sequence

import torch

from compiled_optim._torch import cuda
from compiled_optim.compiler.operands import WEIGHT

from . import matrices
from .cohort import Cohort, run_in_lockstep
from .gradients import Gradients
from .graph_memory import CapturedSteps, GraphMemory
from .inputs import Algorithm, StepInputs
from .plan import Plan
from .sparse import RowUpdate, densify, list_all, wants_rows
from .storage.sharding import local_part
from .storage.tracker import Tracked


class Runner:
    def __init__(self, algorithm: Algorithm, graph_memory: GraphMemory) -> None:
        self._algorithm = algorithm
        self._graph_memory = graph_memory
        self.launches = 0

    def run(self, plan: Plan, inputs: StepInputs, gradients: Gradients | Tracked) -> None:
        has_own_numbers = plan.tables.current is not plan.tables.shared
        try:
            if has_own_numbers:
                plan.read_numbers_from(plan.tables.current)
            if isinstance(gradients, Gradients):
                self._load_and_launch(plan, inputs, gradients)
            else:  # the tracker has loaded them
                self._launch(plan, inputs, plan.selection.running)
        finally:
            if has_own_numbers:
                plan.read_numbers_from(plan.tables.shared)

    def finish_replay(self, plan: Plan, inputs: StepInputs, captured: CapturedSteps) -> None:
        """Do the periodic work that follows a graph's steps."""
        _open_group_readers(plan, inputs)
        matrices.finish_steps(captured.periodic)

    def _load_and_launch(self, plan: Plan, inputs: StepInputs, gradients: Gradients) -> None:
        """Every gradient is taken before the first write, so a bad one leaves all as it was."""
        # Only a cohort's own kernels would send the numbers, along with their addresses.
        if gradients.sparse or not plan.is_compiled:
            plan.tables.flush()
        plan.selection.select(gradients, inputs.state)
        cohorts = list(plan.selection.running)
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
            plan.selection.bump_versions()

    def _launch(self, plan: Plan, inputs: StepInputs, cohorts: Sequence[Cohort]) -> None:
        capture = self._graph_memory.capture
        for cohort in cohorts:
            is_capturing = plan.tables.is_step_captured and cuda.is_capturing(cohort.device)
            used = cohort.passes.open(is_capturing)
            self.launches += cohort.passes.launches
            if is_capturing:
                plan.note_capture(is_ours=capture is not None)
                # Holding a weight's memory also keeps it from being moved.
                weights = [slot.param.detach() for slot in cohort.slots]
                self._graph_memory.keep(plan, cohort.passes, used, weights)
        if not plan.batches:
            run_in_lockstep(cohorts)
            return
        _open_group_readers(plan, inputs)
        statuses = {cohort.batch: cohort.passes.statuses for cohort in cohorts if cohort.batch}
        captured = None if capture is None else capture.periodic
        with matrices.around_step(statuses, self._algorithm.process_group, captured):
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


def _open_group_readers(plan: Plan, inputs: StepInputs) -> None:
    for reader in plan.group_readers:
        reader.open(inputs.groups, plan.hyperparameters.scalar)
