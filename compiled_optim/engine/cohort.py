"""Tensors that share a program and a device, and so share their launches."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch import private
from compiled_optim.compiler.noise import is_sample
from compiled_optim.compiler.operands import GRAD, WEIGHT, Ref, Role

from .addresses import AddressTable
from .compiled import CompiledPasses
from .eager import EagerPasses, Pool
from .matrices import Batch
from .passes import Passes
from .storage import memory
from .storage.sharding import Sharding
from .storage.slot import Slot


class Cohort:
    passes: Passes
    batch: Batch | None = None

    def __init__(
        self, slots: Sequence[Slot], vectors: dict[Ref, Tensor], sharding: Sharding | None
    ) -> None:
        self.slots = slots
        self.vectors = vectors
        self.sharding = sharding
        self.program = slots[0].program
        self.device = slots[0].device
        # For each stage, the sums over tensors of which it leaves a part.
        self._shared = [
            sorted(ref for ref, _ in stage.outputs if ref.role is Role.SHARED)
            for stage in self.program.stages
        ]
        # During a step: what the kernels read, and each copy that must be written back.
        self._held: list[Any] = []
        self._copies: list[tuple[Tensor, Tensor]] = []
        if self.program.matrix_functions:
            self.batch = Batch(slots, vectors, sharding)
        if sharding:
            # Ranks sort uneven shards differently, so they exchange sums in parameter order.
            order = sorted(range(len(slots)), key=lambda index: slots[index].param_index)
            self._order = memory.upload(order, torch.int64, self.device)

    def start(self, label: str | None, pool: Pool, table: AddressTable | None = None) -> None:
        """Run kernels, which a wait announces under `label`, or with None run eagerly."""
        self.label, self.pool = label, pool
        if label is None:
            self.passes = EagerPasses(self.slots, self.vectors, pool)
        else:
            table = table or AddressTable([self.slots])
            self.passes = CompiledPasses(self.slots, self.vectors, label, table)

    def load(self, grads: dict[int, Tensor]) -> None:
        """Take local gradients, by index. This writes no weight and no state."""
        weights, readable, self._copies = [], [], []
        for slot in self.slots:
            weight, grad = None, grads.get(slot.param_index)
            if grad is not None:
                weight = slot.param
                if not slot.is_usual(weight, grad):
                    weight, grad = self._make_readable(slot, grad)
            weights.append(weight)
            readable.append(grad)
        self._held = [weights, readable]
        self.passes.point_at(weights, readable)

    def run(self) -> Iterator[tuple[int, Tensor]]:
        """Run the stages, pausing at each sum over tensors with its number and our part of it."""
        for number, stage in enumerate(self.program.stages):
            if self.batch and stage.scope == "matrix":
                self.batch.run(stage.call)
                continue
            totals = self.passes.run(number)
            if totals is not None and self.sharding and not is_sample(stage):
                exchanged = totals.index_select(1, self._order)
                self.sharding.join_shards(exchanged, stage.is_max)
                totals.index_copy_(1, self._order, exchanged)
            if self.sharding and self.program.form.columns:
                self.sharding.join_columns(self.slots, self.passes.statuses, stage)
            for ref in self._shared[number]:
                yield ref.name, self.vectors[ref]

    def read_numbers_from(self, rows: Mapping[Ref, Tensor]) -> None:
        """Take the groups' numbers from other tables."""
        self.vectors.update(rows)
        self.follow_buffers()

    def follow_buffers(self) -> None:
        self.passes.follow_buffers()
        if self.batch:
            self.batch.follow_buffers()

    def write_back(self) -> None:
        for tensor, staged in self._copies:
            tensor.copy_(torch.view_as_complex(staged) if tensor.is_complex() else staged)

    def close(self) -> None:
        self._held, self._copies = [], []
        self.passes.close()

    def _make_readable(self, slot: Slot, grad: Tensor) -> tuple[Tensor, Tensor]:
        weight = private.local_shard(slot.param)
        target, itemsize = self.program.target, self.program.dtypes[WEIGHT].itemsize
        is_odd = weight.data_ptr() % itemsize or not private.is_plain(weight)
        written = weight if target == WEIGHT else grad
        if written.is_inference():
            slot.check_writable(written, target)
        if slot.is_staged or is_odd:
            weight = self._stage(slot, weight, WEIGHT, target)
        if not slot.can_read(grad, GRAD):
            grad = self._stage(slot, grad, GRAD, target)
        return memory.as_real(weight), memory.as_real(grad)

    def _stage(self, slot: Slot, tensor: Tensor, ref: Ref, target: Ref) -> Tensor:
        staged = slot.staged(tensor, ref)
        if ref == target:
            slot.check_writable(tensor, ref)
            self._copies.append((tensor.detach(), staged))
        return staged


def run_in_lockstep(cohorts: Sequence[Cohort]) -> None:
    """Drive cohorts through a step together, adding up the terms that they share."""
    runs, paused = {}, {}
    for cohort in cohorts:
        run = cohort.run()
        if stop := next(run, None):
            runs[cohort], paused[cohort] = run, stop
    while paused:
        meeting = _next_meeting(paused)
        first, *others = (paused[cohort][1] for cohort in meeting)
        for other in others:
            first.add_(other.to(first.device))
        if meeting[0].program.may_skip:
            # Replicas normally agree already; if one alone overflows, all must skip.
            for sharding in dict.fromkeys(c.sharding for c in meeting if c.sharding):
                sharding.agree_across_replicas(first)
        for other in others:
            other.copy_(first)
        for cohort in meeting:
            if stop := next(runs[cohort], None):
                paused[cohort] = stop
            else:
                del paused[cohort]


def _next_meeting(paused: Mapping[Cohort, tuple[int, Tensor]]) -> list[Cohort]:
    """The cohorts that wait at one sum, which no other has still to reach."""
    keys = {cohort: cohort.program.exchanges[number:] for cohort, (number, _) in paused.items()}
    for key, *_ in keys.values():
        if not any(key in own[1:] for own in keys.values()):
            return [cohort for cohort, own in keys.items() if own[0] == key]
    raise RuntimeError("a rule must take its sums over tensors in the same order for all tensors")
