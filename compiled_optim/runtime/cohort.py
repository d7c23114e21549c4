"""Tensors that share a program and a device, and so share their launches."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from .._torch import private
from ..compiler.operands import GRAD, GROUP, ORDINAL, WEIGHT, Ref, Role
from ..storage import memory
from ..storage.sharding import Sharding
from ..storage.slot import Slot
from .compiled import CompiledPasses
from .eager import EagerPasses, Pool
from .passes import Grads, Passes


class Cohort:
    passes: Passes

    def __init__(
        self, slots: Sequence[Slot], vectors: dict[Ref, Tensor], sharding: Sharding | None
    ) -> None:
        self.slots, self.vectors, self.sharding = slots, vectors, sharding
        self.program, self.device = slots[0].program, slots[0].device
        self._terms = [
            [vectors[ref] for ref, _ in stage.outputs if ref.role is Role.SHARED]
            for stage in self.program.stages
        ]
        # Whether it takes part in a step in which none of its tensors has a gradient.
        self.always_runs = any(map(len, self._terms)) or bool(self.program.refs(Role.CARRIED))
        self._held: list[Any] = []
        self._copies: list[tuple[Tensor, Tensor]] = []
        if sharding:
            # Ranks sort uneven shards differently, so they exchange sums in parameter order.
            order = sorted(range(len(slots)), key=lambda index: slots[index].ordinal)
            self._order = memory.upload(order, torch.int64, self.device)

    def start(self, label: str | None, pool: Pool) -> None:
        """Run kernels, which a wait announces under `label`, or with None run eagerly."""
        self.label, self.pool = label, pool
        if label is None:
            self.passes = EagerPasses(self.slots, self.vectors, pool)
        else:
            self.passes = CompiledPasses(self.slots, self.vectors, label)

    def load(self, grads: Grads) -> None:
        """Take local gradients, by ordinal. This writes no weight and no state."""
        target, weights, readable = self.program.target, [], []
        itemsize, self._copies = self.program.dtypes[WEIGHT].itemsize, []
        for slot in self.slots:
            weight, grad = None, grads[slot.ordinal]
            if grad is not None:
                weight = private.local_shard(slot.param)
                is_odd = weight.data_ptr() % itemsize or not private.is_plain(weight)
                if slot.is_staged or is_odd:
                    weight = self._stage(slot, weight, WEIGHT, target)
                if not slot.can_read(grad, GRAD):
                    grad = self._stage(slot, grad, GRAD, target)
                weight, grad = memory.as_real(weight), memory.as_real(grad)
            weights.append(weight)
            readable.append(grad)
        self._held = [weights, readable]
        self.passes.point_at(weights, readable)

    def run(self) -> Iterator[list[Tensor]]:
        """Run the stages, pausing wherever terms must be summed with those of other cohorts."""
        for number, terms in enumerate(self._terms):
            totals = self.passes.run(number)
            if totals is not None and self.sharding:
                exchanged = totals.index_select(1, self._order)
                self.sharding.add_shards(exchanged)
                totals.index_copy_(1, self._order, exchanged)
            if terms:
                yield terms

    def finish(self) -> None:
        for tensor, staged in self._copies:
            tensor.copy_(torch.view_as_complex(staged) if tensor.is_complex() else staged)
        self.close()

    def close(self) -> None:
        self._held, self._copies = [], []
        self.passes.close()

    def _stage(self, slot: Slot, tensor: Tensor, ref: Ref, target: Ref) -> Tensor:
        staged = slot.staged(tensor, ref)
        if ref == target:
            self._copies.append((tensor.detach(), staged))
        return staged


def allocate_vectors(slots: Sequence[Slot], hypers: Mapping[Ref, Tensor], groups: int) -> Any:
    """What a cohort's stages pass to each other, and the facts that they read of each slot."""
    program, device = slots[0].program, slots[0].device
    vectors: dict[Ref, Any] = dict(hypers)
    vectors[GROUP] = memory.upload([slot.group for slot in slots], torch.int64, device)
    for ref, dtype in program.dtypes.items():
        if ref == ORDINAL:
            vectors[ref] = memory.upload([slot.ordinal for slot in slots], dtype, device)
        elif ref.role is Role.SIZE:
            vectors[ref] = memory.upload([slot.size(ref.name) for slot in slots], dtype, device)
        elif ref.unit == "column" and ref.role is not Role.STATE:
            vectors[ref] = _allocate_columns(slots, ref, dtype)
        elif ref.role in (Role.VALUE, Role.CARRIED, Role.SHARED):
            length = {"tensor": len(slots), "group": groups, "all": 1}[ref.unit]
            vectors[ref] = torch.zeros(length, dtype=dtype, device=device)
    return vectors


def _allocate_columns(slots: Sequence[Slot], ref: Ref, dtype: torch.dtype) -> dict[int, Tensor]:
    """Give each slot its row of scratch. Return those of equal length as one, by their first."""
    families = {}
    for (middle, last), run in groupby(enumerate(slots), lambda item: item[1].folded[1:]):
        indices, members = zip(*run, strict=True)
        rows = memory.allocate_rows(len(members), middle * last, dtype, members[0].device)
        families[indices[0]] = rows
        for slot, home in zip(members, rows, strict=True):
            slot.homes[ref] = home
    return families


def run_in_lockstep(cohorts: Sequence[Cohort]) -> None:
    """Drive cohorts through a step together, adding up the terms that they share."""
    runs = [cohort.run() for cohort in cohorts]
    while paused := [terms for run in runs if (terms := next(run, None))]:
        for first, *others in zip(*paused, strict=True):
            for other in others:
                first.add_(other.to(first.device))
            if cohorts[0].program.may_skip:
                # Replicas normally agree already; if one alone overflows, all must skip.
                for sharding in dict.fromkeys(c.sharding for c in cohorts if c.sharding):
                    sharding.agree_across_replicas(first)
            for other in others:
                other.copy_(first)
    for cohort in cohorts:
        cohort.finish()
