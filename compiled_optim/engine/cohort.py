"""Tensors that share a program and a device, and so one set of per-tensor vectors."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from . import memory
from .batch import ACTIVE, Batch, Grads, Launch
from .kernels import get_kernel
from .lowering import Stage
from .pack import Pack
from .recorder import Ref
from .sharding import Sharding
from .slot import Slot
from .solo import Solo
from .streams import run_independent
from .sums import Sums


class Cohort:
    def __init__(
        self,
        slots: Sequence[Slot],
        hypers: Mapping[Ref, Tensor],
        groups: int,
        state: Mapping[Tensor, Any],
        sharding: Sharding | None,
        compiled: bool,
    ) -> None:
        self.program, self.device = slots[0].program, slots[0].weight.device
        self.sharding, self.compiled = sharding, compiled
        self.batches = _batches(slots, state, compiled)
        self.slots = [slot for batch in self.batches for slot in batch.slots]
        self.vectors = dict(hypers)
        self._allocate_vectors(groups)
        self._sums = {
            number: Sums(names, self.batches, sharding)
            for number, stage in enumerate(self.program.stages)
            if (names := stage.named("tensor_partial"))
        }
        for sums in self._sums.values():
            self.vectors.update(sums.totals)
        self._terms: dict[int, list[Tensor]] = {}
        self._decisions: dict[int, Launch] = {}
        for number, stage in enumerate(self.program.stages):
            self._bind(number, stage)
        # Passes with no decision between them run batch by batch, while its data is in cache.
        phases = groupby(range(len(self.program.stages)), self._decisions.__contains__)
        self._phases = [(decides, list(numbers)) for decides, numbers in phases]
        # Whether it takes part in a step in which none of its tensors has a gradient.
        self.always_runs = bool(self._terms or self.program.named("carried"))
        self._mask = self._pushed_mask = self.vectors[ACTIVE]
        self._captured_masks: list[Tensor] = []
        self._pushed_present = [True] * len(self.slots)
        self.select({slot.ordinal: True for slot in self.slots})

    def select(self, present: Sequence[bool] | Mapping[int, bool]) -> None:
        """Say, by ordinal, which parameters have a gradient from now on."""
        self._present = [present[slot.ordinal] for slot in self.slots]
        for batch in self.batches:
            batch.present = self._present[batch.first : batch.first + len(batch.slots)]
            batch.complete = all(batch.present)
        self._running = [batch for batch in self.batches if any(batch.present)]

    def load(self, grads: Grads) -> None:
        self._choose_mask()
        for batch in self._running:
            batch.load(grads)

    def run(self) -> Iterator[list[Tensor]]:
        """Run the stages, pausing wherever terms must be summed with those of other cohorts."""
        for decides, numbers in self._phases:
            if not decides:
                jobs = [partial(batch.run, numbers) for batch in self._running]
                run_independent(self.device, jobs)
            for number in numbers:
                if decides:
                    self._decisions[number]({ACTIVE: self._mask})
                if number in self._sums:
                    self._sums[number].complete()
                if number in self._terms:
                    yield self._terms[number]

    def finish(self) -> None:
        for batch in self._running:
            batch.finish()

    def _choose_mask(self) -> None:
        """Masks are never written twice, so a graph keeps the one that it was captured with."""
        capturing = memory.is_capturing(self.device)
        if self._present == self._pushed_present:
            self._mask = self._pushed_mask
        elif capturing:
            self._mask = torch.ones_like(self._pushed_mask)
            for index, present in enumerate(self._present):
                if not present:
                    self._mask[index].zero_()
        else:
            self._mask = self._pushed_mask = memory.upload(self._present, torch.bool, self.device)
            self._pushed_present = self._present
        if capturing:
            self._captured_masks.append(self._mask)

    def _allocate_vectors(self, groups: int) -> None:
        program, slots, vectors = self.program, self.slots, self.vectors
        sizes = {"tensors": len(slots), "groups": groups, 1: 1}

        def new(length: int, dtype: torch.dtype) -> Tensor:
            return torch.zeros(length, dtype=dtype, device=self.device)

        vectors[ACTIVE] = ~new(len(slots), torch.bool)
        for name, spec in program.states.items():
            if spec.per == "tensor":
                ref = program.state_ref(name)
                vectors[ref] = new(len(slots), program.dtypes[ref])
                for slot, home in zip(slots, vectors[ref].unbind(), strict=True):
                    slot.homes[name] = home
        for stage in program.stages:
            for ref, (dtype, shape) in zip(stage.refs, stage.source.operands, strict=True):
                if ref in vectors or stage.scope != "tensor" or ref.role.endswith("_total"):
                    continue
                if ref.role in ("group", "ordinal"):
                    values = [getattr(slot, ref.role) for slot in slots]
                    vectors[ref] = memory.upload(values, dtype, self.device)
                elif ref.role == "size":
                    values = [slot.size(ref.name) for slot in slots]
                    vectors[ref] = memory.upload(values, dtype, self.device)
                else:
                    vectors[ref] = new(sizes[shape[0]], dtype)
                    if ref.role.endswith("_term"):  # terms are summed in place
                        vectors[Ref(ref.role.replace("_term", "_total"), ref.name)] = vectors[ref]

    def _bind(self, number: int, stage: Stage) -> None:
        kernel = get_kernel(stage.source, self.device, self.compiled)
        if stage.scope == "tensor":
            self._decisions[number] = Launch(stage, kernel, [self.vectors[r] for r in stage.refs])
            if terms := [self.vectors[ref] for ref in stage.refs if ref.role.endswith("_term")]:
                self._terms[number] = terms
            return
        for index, batch in enumerate(self.batches):
            partials = self._sums[number].partials(index) if number in self._sums else {}
            batch.bind(number, stage, kernel, {**self.vectors, **partials})


def _batches(slots: Sequence[Slot], state: Mapping[Tensor, Any], compiled: bool) -> list[Batch]:
    form = slots[0].program.form
    packs: dict[tuple[int, ...], list[Slot]] = {}
    for slot in slots:
        if not slot.alone:
            packs.setdefault(slot.folded if form.columns else slot.folded[1:], []).append(slot)

    batches: list[Batch] = []
    first = 0
    for members in packs.values():
        members.sort(key=lambda slot: (slot.weight.shape, slot.strides))
        batches.append(Pack(members, first, compiled))
        first += len(members)
    for place, slot in enumerate((slot for slot in slots if slot.alone), first):
        batches.append(Solo(slot, place, compiled, state.get(slot.param, {})))
    return batches
