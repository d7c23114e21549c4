"""Runs a cohort's stages without a compiler, on ordinary views that fit in a cache."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._torch import cuda, private
from ..backends.eager import Function, function_of
from ..compiler.operands import (
    ACTIVE,
    GRAD,
    GROUP,
    POSITION,
    SUMMED_DIMS,
    WEIGHT,
    WITHIN_TILE,
    Ref,
    Role,
    shape_in_tile,
)
from ..devices import kind_of, widest_dtype
from ..storage import memory
from ..storage.slot import Slot
from .passes import Passes

# Scratch memory by device, dtype and number, for cohorts that never run at the same time.
Pool = dict[tuple[torch.device, torch.dtype, int], Tensor]


@dataclass
class _Piece:
    """Equal tensors that lie side by side, or a part of one, as `[tensors, rows, middle, last]`."""

    members: slice
    start: int
    shape: tuple[int, ...]
    views: dict[Ref, Tensor]
    # For each stage, its arguments, with None for those that are new in every step.
    arguments: list[list[Any]] = field(default_factory=list)
    # The memory of the gradients' view, in the shape that they have one after another.
    joined: Tensor | None = None


class EagerPasses(Passes):
    def __init__(self, slots: Sequence[Slot], vectors: dict[Ref, Tensor], pool: Pool) -> None:
        super().__init__(slots, vectors)
        self._pool = pool
        self._functions = [function_of(stage) for stage in self.program.stages]
        self._totals: dict[int, Tensor] = {}
        self._own: dict[Ref, Tensor] = {}
        for number, stage in enumerate(self.program.stages):
            if refs := stage.sums("tensor"):
                shape = (len(refs), len(slots))
                self._totals[number] = torch.zeros(
                    shape, dtype=widest_dtype(self.device), device=self.device
                )
                self._own.update(zip(refs, self._totals[number], strict=True))
        self._grads: list[Any] = []
        self.follow_buffers()

    @property
    def statuses(self) -> bytes:
        return bytes(grad is not None for grad in self._grads)

    def follow_buffers(self) -> None:
        self._addresses: list[Any] = []
        refs = [ref for ref in self.slots[0].buffers if ref.unit == "tensor"]
        self._cells = {ref: [slot.buffers[ref] for slot in self.slots] for ref in refs}

    def point_at(self, weights: Sequence[Any], grads: Sequence[Any]) -> None:
        addresses = [weight if weight is None else weight.data_ptr() for weight in weights]
        if addresses != self._addresses:
            self._addresses = []
            with cuda.outside_capture(self.device), torch.inference_mode(False), torch.no_grad():
                self._pieces = list(self._cut(weights))
                present = [weight is not None for weight in weights]
                self._active = memory.upload(present, torch.bool, self.device)
                self._decisions = [
                    list(map(self._lasting, function.operands)) if stage.scope == "tensor" else []
                    for stage, function in zip(self.program.stages, self._functions, strict=True)
                ]
            self._addresses = addresses
        self._grads = list(grads)

    def open(self, is_capturing: bool) -> object:
        return self._pieces, self._active

    def close(self) -> None:
        self._grads = []

    def run(self, number: int) -> Tensor | None:
        stage, function = self.program.stages[number], self._functions[number]
        scope = stage.scope
        reduce, join = (torch.amax, torch.maximum) if stage.is_max else (torch.sum, torch.add)
        if scope == "tensor":
            self._decide(function, self._decisions[number])
            return None
        if (totals := self._totals.get(number)) is not None:
            totals.fill_(-math.inf if stage.is_max else 0)
        fresh = [(i, ref) for i, ref in enumerate(function.operands) if ref in (GRAD, POSITION)]
        for piece in self._pieces:
            if scope == "column" and piece.start:
                continue
            arguments, made = piece.arguments[number].copy(), dict[Ref, Tensor]()
            for place, ref in fresh:
                if ref not in made:
                    made[ref] = self._gradient(piece) if ref == GRAD else self._positions(piece)
                arguments[place] = made[ref]
            for ref, term in zip(function.sums, function.call(*arguments), strict=True):
                total, view = reduce(term, SUMMED_DIMS[ref.unit], keepdim=True), piece.views[ref]  # type: ignore[operator]
                is_partial = piece.start and ref.unit in ("tensor", "column")
                join(view, total, out=view) if is_partial else view.copy_(total)
            if (
                function is self._functions[-1]
                and self.program.target == GRAD
                and piece.shape[0] > 1
            ):
                grads = self._grads[piece.members]
                private.copy_each(grads, made[GRAD].view(-1, *grads[0].shape).unbind())
        return totals

    def _decide(self, function: Function, lasting: list[Tensor | None]) -> None:
        groups, gathered = self.vectors[GROUP], {}
        for ref, value in zip(function.operands, lasting, strict=True):
            if value is None and ref not in gathered:
                is_state = ref.role is Role.STATE
                gathered[ref] = (
                    torch.stack(self._cells[ref])
                    if is_state
                    else self.vectors[ref].index_select(0, groups)
                )
        terms = function.call(*map(gathered.get, function.operands, lasting))
        for ref, term in zip(function.sums, terms, strict=True):
            total = self.vectors[ref]
            if ref.unit == "group":
                # In a fixed order: `index_add` would use atomics.
                numbers = torch.arange(len(total), device=self.device)
                term = torch.where(groups == numbers[:, None], term, 0.0)
            total.copy_(term.sum(-1))
        for ref, values in gathered.items():
            if ref.role is Role.STATE:
                private.copy_each(self._cells[ref], values.unbind())

    def _lasting(self, ref: Ref) -> Tensor | None:
        """A view with one value for each slot, unless those must be gathered in every step."""
        if ref.role is Role.STATE:
            return memory.stacked(self._cells[ref], ())
        if ref == ACTIVE:
            return self._active
        vector = self._own[ref] if ref in self._own else self.vectors[ref]
        if ref.unit == "tensor":
            return vector
        return vector.expand(len(self.slots)) if len(vector) == 1 else None

    def _gradient(self, piece: _Piece) -> Tensor:
        first, *others = grads = self._grads[piece.members]
        if others:
            (torch.cat if first.ndim else torch.stack)(grads, out=piece.joined)
            return piece.views[GRAD]
        _, rows, middle, last = piece.shape
        strides = (rows * middle * last, middle * last, last, 1)
        return first.as_strided(piece.shape, strides, first.storage_offset() + piece.start)

    def _positions(self, piece: _Piece) -> Tensor:
        end = piece.start + math.prod(piece.shape[1:])
        places = torch.arange(piece.start, end, device=self.device)
        return places.int().view(piece.shape[1:]).expand(piece.shape)

    def _scratch(self, dtype: torch.dtype, number: int, shape: Sequence[int]) -> Tensor:
        key, count = (self.device, dtype, number), math.prod(shape)
        if key not in self._pool or len(self._pool[key]) < count:
            most = min(kind_of(self.device).piece, sum(slot.numel for slot in self.slots))
            self._pool[key] = torch.empty(max(count, most), dtype=dtype, device=self.device)
        return self._pool[key][:count].view(shape)

    def _cut(self, weights: Sequence[Any]) -> Iterator[_Piece]:
        limit = kind_of(self.device).piece
        for members in self._runs(weights, limit):
            slots = self.slots[members]
            rows, middle, last = slots[0].folded
            whole = {WEIGHT: memory.stacked(weights[members], slots[0].folded)}
            for ref in slots[0].buffers:
                if ref.unit != "tensor":
                    shape = shape_in_tile(ref.unit, (1, rows, middle, last))[1:]
                    whole[ref] = memory.stacked([slot.buffers[ref] for slot in slots], shape)
            dim, length, size = (3, last, 1) if self.program.form.flat else (1, rows, middle * last)
            stride = max(limit // size, 1)
            for done in range(0, length, stride):
                part = (dim, done, min(stride, length - done))
                views: Any = {
                    ref: view if ref.unit == "column" else view.narrow(*part)  # type: ignore
                    for ref, view in whole.items()
                }
                piece = _Piece(members, done * size, tuple(views[WEIGHT].shape), views)
                self._add_arguments(piece)
                yield piece

    def _add_arguments(self, piece: _Piece) -> None:
        for ref, dtype in self.program.dtypes.items():
            if ref.unit == "tensor" and ref.role in (Role.VALUE, Role.SUM):
                vector = self._own[ref] if ref in self._own else self.vectors[ref]
                piece.views[ref] = vector[piece.members].view(-1, 1, 1, 1)
            elif ref.unit in WITHIN_TILE and ref.role is Role.SUM:
                shape = shape_in_tile(ref.unit, piece.shape)
                piece.views[ref] = torch.empty(shape, dtype=dtype, device=self.device)
        if piece.shape[0] > 1:
            piece.views[GRAD] = self._scratch(self.program.dtypes[GRAD], -1, piece.shape)
            piece.joined = piece.views[GRAD].view(
                -1, *self.slots[piece.members][0].layout.shape[1:]
            )
        for function in self._functions:
            scratch = (self._scratch(d, i, piece.shape) for i, d in enumerate(function.scratch))
            piece.arguments.append([*map(piece.views.get, function.operands), *scratch])

    def _runs(self, weights: Sequence[Any], limit: int) -> Iterator[slice]:
        """Neighbours of one shape, all of whose memory is evenly spaced."""
        refs = [ref for ref in self.slots[0].buffers if ref.unit != "tensor"]
        first, spacing = 0, None
        for index, slot in enumerate(self.slots):
            if weights[index] is None or not slot.numel:
                first = index + 1
                continue
            gaps = None
            if index + 1 < len(self.slots) and (index + 2 - first) * slot.numel <= limit:
                after, pair = self.slots[index + 1], weights[index : index + 2]
                if pair[1] is not None and after.layout == slot.layout and pair[0].is_contiguous():
                    pairs = [pair, *([slot.buffers[ref], after.buffers[ref]] for ref in refs)]
                    gaps = [memory.distances(pair)[0] for pair in pairs]
            if not gaps or not all(gaps) or (index > first and gaps != spacing):
                yield slice(first, index + 1)
                first = index + 1
            spacing = gaps
