"""Small tensors side by side in flat buffers, updated by one launch."""

import itertools
from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import memory
from .batch import GRAD, WEIGHT, Batch, Gathered, Grads
from .geometry import BLOCK, Span, contiguous_strides
from .recorder import Ref
from .slot import Slot

# From this many equal shapes, one `cat` beats copying them one by one on a CPU.
_CAT_FROM = 4


class _Run(NamedTuple):
    """Neighbours of one shape, and the part of the gradient buffer that they fill."""

    pick: Any
    joined: Tensor
    # Where each goes from there, if the buffer has padding between them.
    padded: Tensor | None


class Pack(Batch):
    """The slots come sorted by shape. Unless tiles are flat, their rows are equally long."""

    def __init__(self, slots: Sequence[Slot], first: int, compiled: bool) -> None:
        super().__init__(slots, first, compiled)
        program = self.program
        rows, middle, last = slots[0].folded
        # Column sums stay within a tile, so there each tensor is one tile.
        self._counts = [1 if program.form.columns else slot.folded[0] for slot in slots]
        *self.first_tiles, self.tiles = itertools.accumulate(self._counts, initial=0)
        tile = (rows if program.form.columns else 1, middle, last)
        self._tile_size = tile[0] * middle * last
        self.spans = list(Span(0, 0, (self.tiles, *tile)).split(self.limit))

        self._weights, self._grads = self._allocate(WEIGHT), self._allocate(GRAD)
        for name, spec in program.states.items():
            if spec.per == "element":
                for slot, home in zip(slots, self._allocate(program.state_ref(name)), strict=True):
                    slot.homes[name] = home
        self._borrowed = [index for index, slot in enumerate(slots) if slot.reason]
        self._ordinals = [slot.ordinal for slot in slots]
        self._find_runs()
        self._move_weights()
        self._written: list[tuple[Tensor, Tensor]] = []

    def grad_homes(self) -> dict[int, Tensor]:
        return dict(zip(self._ordinals, self._grads, strict=True))

    def _gather(self, grads: Grads) -> None:
        singles = self._singles if self.complete else range(len(self.slots))
        for run in self._runs if self.complete else ():
            torch.cat(run.pick(grads), out=run.joined)
            if run.padded is not None:
                run.padded.copy_(run.joined.view(run.padded.shape))
        memory.copy_pairs(self._with_grads(self._grads, singles, grads))

    def load(self, grads: Grads) -> None:
        if not isinstance(grads, Gathered):
            self._gather(grads)
        # Writing the others back would tell autograd that they have changed.
        updated = (index for index in self._borrowed if self.present[index])
        weights = [(self._weights[index], self.slots[index].weight) for index in updated]
        memory.copy_pairs(weights)
        if self.program.target == "grad":
            self._written = self._with_grads(self._grads, range(len(self.slots)), grads)
        else:
            self._written = weights

    def finish(self) -> None:
        memory.copy_pairs([(home, staged) for staged, home in self._written])
        self._written = []

    def _with_grads(
        self, views: list[Tensor], members: Sequence[int], grads: Grads
    ) -> list[tuple[Tensor, Tensor]]:
        ordinals = self._ordinals
        return [(views[i], grad) for i in members if (grad := grads[ordinals[i]]) is not None]

    def _elements(self, ref: Ref, span: Span) -> Tensor:
        if ref.role == "column_partial":
            return span.tiles_of(self.buffers[Ref("column_total", ref.name)])
        return span.of(self.buffers[ref])

    def _per_tile(self, role: str, span: Span) -> Tensor:
        with torch.device("cpu"):
            member = span.tiles_of(torch.repeat_interleave(torch.tensor(self._counts)))
            tile = torch.arange(span.shape[0]) + span.first_tile
            start = (tile - torch.tensor(self.first_tiles)[member]) * self._tile_size
            sizes = torch.tensor([slot.weight.numel() for slot in self.slots])
        values = {
            "member": member,
            "start": start,
            "valid": (sizes[member] - start).clamp(max=BLOCK),
        }
        return memory.upload(values[role], torch.int32, self.device)

    def _allocate(self, ref: Ref) -> list[Tensor]:
        size = self._tile_size
        buffer = memory.zeros(self.tiles * size, self.program.dtypes[ref], self.device)
        self.buffers[ref] = buffer
        return [
            memory.window(buffer, tile * size, slot.weight.shape, slot.strides)
            for slot, tile in zip(self.slots, self.first_tiles, strict=True)
        ]

    def _find_runs(self) -> None:
        self._runs: list[_Run] = []
        self._singles: list[int] = []
        views = enumerate(self._grads)
        for (shape, _), run in itertools.groupby(views, lambda v: (v[1].shape, v[1].stride())):
            members = [index for index, _ in run]
            head, count = self._grads[members[0]], len(members)
            if count < _CAT_FROM or not (head.is_cpu and head.is_contiguous() and head.numel() > 1):
                self._singles += members
                continue
            pitch = self.slots[members[0]].padded_size
            joined = (count * shape[0], *shape[1:])
            pick = itemgetter(*(self._ordinals[index] for index in members))
            if pitch == head.numel():
                target = memory.window(head, 0, joined, contiguous_strides(joined))
                self._runs.append(_Run(pick, target, None))
            else:
                target = memory.window(head, 0, (count, head.numel()), (pitch, 1))
                self._runs.append(_Run(pick, head.new_empty(joined), target))

    def _move_weights(self) -> None:
        for slot, home in zip(self.slots, self._weights, strict=True):
            if slot.reason is None and home.numel():
                moved = slot.weight = memory.stand_alone(home.copy_(slot.weight))
                slot.param.data = torch.view_as_complex(moved) if slot.param.is_complex() else moved
