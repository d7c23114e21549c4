"""The buffers and launches for one arrangement of parameters. A plan can always be rebuilt."""

from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter

import torch
from torch import Tensor

from compiled_optim._torch import cuda, private
from compiled_optim.compiler.operands import GRAD, Ref

from .addresses import AddressTable, length_of
from .arrangement import Arrangement
from .cohort import Cohort
from .compiled import CompiledPasses
from .eager import Pool
from .flattening import flatten_weights
from .group_state import GroupKeys, GroupState, find_cells
from .hyperparameters import Hyperparameters
from .inputs import Algorithm, StepInputs
from .matrices import share_scratch
from .outputs import StepOutputs
from .passes import allocate_vectors
from .selection import Selection
from .storage import watch
from .storage.hyper_tables import HyperTables, TableLayout, TableSet
from .storage.sharding import is_distributed
from .storage.slot import Slot, can_be_trained
from .storage.state import State, StateBuffers

_get_params = itemgetter("params")


class Plan:
    """It holds no parameter: `params` has them only while the engine is being called."""

    def __init__(
        self,
        arrangement: Arrangement,
        algorithm: Algorithm,
        inputs: StepInputs,
        params: list[Tensor],
        group_keys: GroupKeys,
        outputs: StepOutputs,
        will_compile: bool,
        on_drop: Callable[..., None],
    ) -> None:
        groups = inputs.groups
        members = [slots for slots, _ in arrangement.cohorts]
        # A graph holds this, to tell its plan from later ones without keeping any memory alive.
        self.identity = object()
        self.was_captured = False

        # What the plan is for.
        self._params = params
        self._param_identities = watch.Contents([params], keeps_alive=False)
        self.group_lengths = [len(group["params"]) for group in groups]
        self.transforms = inputs.transforms
        self.slots = dict(sorted((slot.param_index, slot) for slots in members for slot in slots))
        self.without_slot = [index for index in range(len(params)) if index not in self.slots]
        self.devices = list(dict.fromkeys(slots[0].device for slots in members))

        # The memory.
        self.tables = _hyper_tables(members, len(groups))
        self.why_not_flat: dict[int, str | None] = {}
        self.cohorts: list[Cohort] = []
        for slots, sharding in arrangement.cohorts:
            self.why_not_flat |= flatten_weights(slots, algorithm.flatten, will_compile)
            vectors = allocate_vectors(slots, self.tables.shared.rows[slots[0].device], len(groups))
            self.cohorts.append(Cohort(slots, vectors, sharding))
        share_scratch(members)
        self.cohort_of = {
            slot.param_index: cohort for cohort in self.cohorts for slot in cohort.slots
        }
        self.batches = [cohort.batch for cohort in self.cohorts if cohort.batch]
        self.group_readers = [batch.reader for batch in self.batches if batch.reads_group]
        self.buffers = StateBuffers(members, inputs.state, on_drop)
        cells, cell_writers = find_cells(self.cohorts)
        self.group_state = GroupState(cells, len(groups), group_keys)

        # What each step checks.
        self.hyperparameters = Hyperparameters(
            groups,
            arrangement.answers,
            arrangement.in_use,
            algorithm.check_group,
            self.tables,
            self.group_state,
        )
        always_running = {cohort for cohort in self.cohorts if cohort.program.exchanges}
        always_running.update(cell_writers, outputs.move_into(self.cohorts))
        self.selection = Selection(params, self.slots, self.cohorts, always_running, self.buffers)
        self._has_shards = any(is_distributed(slot.param) for slot in self.slots.values())
        self._weight_forms = watch.Forms(self._weights(), with_addresses=False)
        self._grad_dtypes = {index: slot.program.dtypes[GRAD] for index, slot in self.slots.items()}
        self.converts_gradients = not all(slot.is_ordinary for slot in self.slots.values())
        self._compiled: list[CompiledPasses] = []

    def start(self, label: str | None) -> None:
        """Choose between kernels and eager functions; see `Cohort.start`. All state stays."""
        self.selection.forget()
        pool: Pool = {}
        for device in self.devices:
            cohorts = [cohort for cohort in self.cohorts if cohort.device == device]
            with cuda.outside_capture(device), torch.inference_mode(False), torch.no_grad():
                members = [cohort.slots for cohort in cohorts]
                staging = self.tables.shared.staging.get(device)
                table = None if label is None else AddressTable(members, staging)
                for cohort in cohorts:
                    cohort.start(label, pool, table)
        self._compiled = [
            cohort.passes for cohort in self.cohorts if isinstance(cohort.passes, CompiledPasses)
        ]

    def start_tracking(self) -> None:
        if self._compiled and not self.converts_gradients:
            self.selection.start_tracking(self._compiled)

    @property
    def is_compiled(self) -> bool:
        return bool(self._compiled)

    def fits_members(self, inputs: StepInputs) -> bool:
        return (
            inputs.transforms == self.transforms
            and list(map(len, map(_get_params, inputs.groups))) == self.group_lengths
            and self._param_identities.hold([self._params])
        )

    def fits_weights(self) -> bool:
        return self._weight_forms.hold(self._weights())

    def fits_gradients(self, grads: Mapping[int, Tensor]) -> bool:
        """Whether each gradient has a slot, whose program's dtype can hold it."""
        for index, grad in grads.items():
            dtype = self._grad_dtypes.get(index)
            if grad.dtype is dtype:
                continue
            if dtype is None or torch.promote_types(grad.dtype.to_real(), dtype) != dtype:
                return False
        return True

    def fits_state(self, state: State) -> bool:
        """Whether every parameter that has state has a slot."""
        params = (self._params[index] for index in self.without_slot)
        return not any(state.get(param) and can_be_trained(param) for param in params)

    def take_state_edits(self, state: State, in_place: bool = False) -> None:
        """Follow what has been put into `optimizer.state`. A graph's memory always stays in use."""
        self.selection.forget()
        with torch.inference_mode(False), torch.no_grad():
            self.buffers.take_edits(
                state, in_place=in_place or self.was_captured, show_again=self.was_captured
            )
            for cohort in self.cohorts:
                cohort.follow_buffers()
        self.buffers.remember(state)

    def read_numbers_from(self, tables: TableSet) -> None:
        for cohort in self.cohorts:
            cohort.read_numbers_from(tables.rows[cohort.device])

    def note_capture(self, is_ours: bool) -> None:
        self.was_captured = True
        if not is_ours:
            self.group_state.note_user_graph()

    def _weights(self) -> list[Tensor]:
        weights = self._params
        if self.without_slot:
            weights = list(map(weights.__getitem__, self.slots))
        return list(map(private.local_shard, weights)) if self._has_shards else weights


def _hyper_tables(cohorts: Sequence[Sequence[Slot]], group_count: int) -> HyperTables:
    """On a GPU each has room for the device's address table, so that one upload sends both."""
    used: list[dict[Ref, torch.dtype]] = [{} for _ in range(group_count)]
    spare_cells: dict[torch.device, int] = {}
    for slots in cohorts:
        for group in {slot.group for slot in slots}:
            used[group].update(slots[0].program.dtypes)
        device = slots[0].device
        spare_cells[device] = spare_cells.get(device, 0) + length_of(slots)
    return HyperTables(TableLayout(used), spare_cells)
