"""Runs a cohort's stages without a compiler, on ordinary views that fit in a cache."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch import cuda, private
from compiled_optim.compiler.operands import (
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
from compiled_optim.compiler.states import SHAPED
from compiled_optim.devices import kind_of, widest_dtype
from compiled_optim.kernels.eager import EagerFunction, function_of

from .passes import Passes
from .storage import memory
from .storage.slot import Slot

# Scratch memory by device, dtype and number, for cohorts that never run at the same time.
Pool = dict[tuple[torch.device, torch.dtype, int], Tensor]
_NEW_IN_EVERY_STEP = (WEIGHT, GRAD, POSITION)
# A CPU sums this many elements on one thread.
_SERIAL_SUM = 2**14


@dataclass
class _Piece:
    """Equal tensors that lie side by side, or a part of one, as `[tensors, rows, middle, last]`."""

    members: slice
    start: int
    shape: tuple[int, ...]
    views: dict[Ref, Tensor]
    # For each stage, its arguments, with None for those that are new in every step.
    arguments: list[list[Any]] = field(default_factory=list)
    # Where weights and gradients that lie apart are gathered, shaped as they are one after another.
    gathered: dict[Ref, Tensor] = field(default_factory=dict)
    # State whose tensors each have their own memory, as on a GPU: those, and their gathered copies.
    apart: dict[Ref, tuple[list[Tensor], list[Tensor]]] = field(default_factory=dict)


class EagerPasses(Passes):
    def __init__(self, slots: Sequence[Slot], vectors: dict[Ref, Tensor], pool: Pool) -> None:
        super().__init__(slots, vectors)
        self._pool = pool
        self._functions = [function_of(stage) for stage in self.program.stages]
        self._totals: dict[int, Tensor] = {}
        self._total_of: dict[Ref, Tensor] = {}
        for number, stage in enumerate(self.program.stages):
            if refs := stage.sums("tensor"):
                shape = (len(refs), len(slots))
                self._totals[number] = torch.zeros(
                    shape, dtype=widest_dtype(self.device), device=self.device
                )
                self._total_of.update(zip(refs, self._totals[number], strict=True))
        self._taken: dict[Ref, Sequence[Any]] = {}
        self.follow_buffers()

    @property
    def statuses(self) -> bytes:
        return bytes(grad is not None for grad in self._taken[GRAD])

    def follow_buffers(self) -> None:
        self._addresses: list[Any] = []
        refs = [ref for ref in self.slots[0].buffers if ref.unit == "tensor"]
        self._cells = {ref: [slot.buffers[ref] for slot in self.slots] for ref in refs}

    def point_at(self, weights: Sequence[Any], grads: Sequence[Any]) -> None:
        addresses = [weight if weight is None else weight.data_ptr() for weight in weights]
        if addresses != self._addresses:
            # What a capture allocates has no values until the replay, so none of it is kept.
            is_capturing = cuda.is_capturing(self.device)
            self._addresses = []
            pool = {} if is_capturing else self._pool
            with torch.inference_mode(False), torch.no_grad():
                self._pieces = list(self._cut(weights, pool))
                self._active = _mask_of_present(weights, self.device)
                self._decisions = [
                    list(map(self._standing_view, function.operands))
                    if stage.scope == "tensor"
                    else []
                    for stage, function in zip(self.program.stages, self._functions, strict=True)
                ]
            self._addresses = [] if is_capturing else addresses
        self._taken = {WEIGHT: weights, GRAD: grads}

    def open(self, is_capturing: bool) -> object:
        return self._pieces, self._active

    def close(self) -> None:
        self._taken = {}

    def run(self, number: int) -> Tensor | None:
        stage, function = self.program.stages[number], self._functions[number]
        scope = stage.scope
        reduce, join = (_max, torch.maximum) if stage.is_max else (_sum, torch.add)
        if scope == "tensor":
            self._decide(function, self._decisions[number])
            return None
        if (totals := self._totals.get(number)) is not None:
            totals.fill_(-math.inf if stage.is_max else 0)
        fresh = [item for item in enumerate(function.operands) if item[1] in _NEW_IN_EVERY_STEP]
        target = self.program.target
        writes_target = any(output.ref == target for output in stage.outputs)
        for piece in self._pieces:
            if scope == "column" and piece.start:
                continue
            arguments = piece.arguments[number].copy()
            made: dict[Ref, Tensor] = {}
            for place, ref in fresh:
                if ref not in made:
                    made[ref] = (
                        self._positions(piece) if ref == POSITION else self._view(piece, ref)
                    )
                arguments[place] = made[ref]
            for ref, (own, copies) in piece.apart.items():
                if ref in function.operands:
                    private.copy_each(copies, own)
            for ref, term in zip(function.sums, function.call(*arguments), strict=True):
                total, view = reduce(term, SUMMED_DIMS[ref.unit]), piece.views[ref]
                if piece.start and ref.unit in ("tensor", "column"):
                    join(view, total, out=view)
                else:
                    view.copy_(total)
            for ref, (own, copies) in piece.apart.items():
                if any(output.ref == ref for output in stage.outputs):
                    private.copy_each(own, copies)
            if writes_target and target in piece.gathered:
                tensors = self._taken[target][piece.members]
                private.copy_each(tensors, made[target].view(-1, *tensors[0].shape).unbind())
        return totals

    def _decide(self, function: EagerFunction, standing: list[Tensor | None]) -> None:
        groups, gathered = self.vectors[GROUP], {}
        for ref, value in zip(function.operands, standing, strict=True):
            if value is None and ref not in gathered:
                is_state = ref.role is Role.STATE
                gathered[ref] = (
                    torch.stack(self._cells[ref])
                    if is_state
                    else self.vectors[ref].index_select(0, groups)
                )
        terms = function.call(*map(gathered.get, function.operands, standing))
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

    def _standing_view(self, ref: Ref) -> Tensor | None:
        """A view with one value for each slot, unless those must be gathered in every step."""
        if ref.role is Role.STATE:
            return memory.stacked(self._cells[ref], ())
        if ref == ACTIVE:
            return self._active
        vector = self._total_of[ref] if ref in self._total_of else self.vectors[ref]
        if ref.unit == "tensor":
            return vector
        return vector.expand(len(self.slots)) if len(vector) == 1 else None

    def _view(self, piece: _Piece, ref: Ref) -> Tensor:
        if ref in piece.gathered:
            tensors: Any = self._taken[ref][piece.members]
            gather = torch.cat if tensors[0].ndim else torch.stack
            gather(tensors, out=piece.gathered[ref])
        if ref in piece.views:
            return piece.views[ref]
        first = self._taken[ref][piece.members.start]
        _, rows, middle, last = piece.shape
        strides = (rows * middle * last, middle * last, last, 1)
        return first.as_strided(piece.shape, strides, first.storage_offset() + piece.start)

    def _positions(self, piece: _Piece) -> Tensor:
        end = piece.start + math.prod(piece.shape[1:])
        places = torch.arange(piece.start, end, device=self.device)
        return places.int().view(piece.shape[1:]).expand(piece.shape)

    def _scratch(self, pool: Pool, dtype: torch.dtype, number: int, shape: Sequence[int]) -> Tensor:
        key, count = (self.device, dtype, number), math.prod(shape)
        if key not in pool or len(pool[key]) < count:
            most = min(kind_of(self.device).piece, sum(slot.numel for slot in self.slots))
            pool[key] = torch.empty(max(count, most), dtype=dtype, device=self.device)
        return pool[key][:count].view(shape)

    def _cut(self, weights: Sequence[Any], pool: Pool) -> Iterator[_Piece]:
        limit = kind_of(self.device).piece
        for members in self._runs(weights, limit):
            slots = self.slots[members]
            rows, middle, last = slots[0].folded
            whole = {}
            # A view of a single weight would keep its memory alive, so that is made in each step.
            if len(slots) > 1:
                whole[WEIGHT] = memory.stacked(weights[members], slots[0].folded)
            for ref in slots[0].buffers:
                if ref.unit not in ("tensor", SHAPED):
                    shape = shape_in_tile(ref.unit, (1, rows, middle, last))[1:]
                    whole[ref] = memory.stacked([slot.buffers[ref] for slot in slots], shape)
            # A flat tensor is cut between elements, and any other between rows.
            dim, length, size = (3, last, 1) if self.program.form.flat else (1, rows, middle * last)
            stride = max(limit // size, 1)
            for done in range(0, length, stride):
                part = (dim, done, min(stride, length - done))
                views: Any = {
                    ref: view if ref.unit == "column" else view.narrow(*part)
                    for ref, view in whole.items()
                    if view is not None
                }
                extents = [len(slots), rows, middle, last]
                extents[dim] = part[2]
                piece = _Piece(members, done * size, tuple(extents), views)
                apart = [ref for ref, view in whole.items() if view is None and ref != WEIGHT]
                self._add_room_for(apart, piece, pool)
                self._add_arguments(piece, pool)
                yield piece

    def _add_room_for(self, apart: Sequence[Ref], piece: _Piece, pool: Pool) -> None:
        """In the pool, -2 and -1 are for gradients and weights, and 0 and up for functions."""
        for number, ref in enumerate(apart, 3):
            own = [slot.buffers[ref] for slot in self.slots[piece.members]]
            shape = shape_in_tile(ref.unit, piece.shape)
            piece.views[ref] = room = self._scratch(pool, own[0].dtype, -number, shape)
            piece.apart[ref] = own, list(room.view(len(own), *own[0].shape))

    def _add_arguments(self, piece: _Piece, pool: Pool) -> None:
        for ref, dtype in self.program.dtypes.items():
            if ref.unit == "tensor" and ref.role in (Role.VALUE, Role.SUM):
                vector = self._total_of[ref] if ref in self._total_of else self.vectors[ref]
                piece.views[ref] = vector[piece.members].view(-1, 1, 1, 1)
            elif ref.unit in WITHIN_TILE and ref.role is Role.SUM:
                shape = shape_in_tile(ref.unit, piece.shape)
                piece.views[ref] = torch.empty(shape, dtype=dtype, device=self.device)
        for number, ref in enumerate((GRAD, WEIGHT), -2):
            if piece.shape[0] > 1 and ref not in piece.views:
                piece.views[ref] = self._scratch(
                    pool, self.program.dtypes[ref], number, piece.shape
                )
                shape = self.slots[piece.members.start].layout.shape
                piece.gathered[ref] = piece.views[ref].view(-1, *shape[1:])
        for function in self._functions:
            dtypes = enumerate(function.scratch)
            scratch = (self._scratch(pool, dtype, i, piece.shape) for i, dtype in dtypes)
            piece.arguments.append([*map(piece.views.get, function.operands), *scratch])

    def _runs(self, weights: Sequence[Any], limit: int) -> Iterator[slice]:
        """Neighbours of one shape, all of whose state is evenly spaced or will be gathered."""
        refs = [ref for ref in self.slots[0].buffers if ref.unit not in ("tensor", SHAPED)]
        if kind_of(self.device).has_streams:
            refs = [ref for ref in refs if ref.role is not Role.STATE]
        first, spacing = 0, None
        for index, slot in enumerate(self.slots):
            if weights[index] is None or not slot.numel:
                first = index + 1
                continue
            gaps = None
            if index + 1 < len(self.slots) and (index + 2 - first) * slot.numel <= limit:
                after, pair = self.slots[index + 1], weights[index : index + 2]
                if pair[1] is not None and after.layout == slot.layout and pair[0].is_contiguous():
                    gaps = [memory.distance(slot.buffers[ref], after.buffers[ref]) for ref in refs]
            if gaps is None or not all(gaps) or (index > first and gaps != spacing):
                yield slice(first, index + 1)
                first = index + 1
            spacing = gaps


def _mask_of_present(weights: Sequence[Any], device: torch.device) -> Tensor:
    """It is filled run by run, since a capture could not hold an upload."""
    mask = torch.zeros(len(weights), dtype=torch.bool, device=device)
    start = 0
    for is_present, run in groupby(weight is not None for weight in weights):
        end = start + len(list(run))
        if is_present:
            mask[start:end].fill_(True)
        start = end
    return mask


def _max(terms: Tensor, dims: tuple[int, ...]) -> Tensor:
    return terms.amax(dims, keepdim=True)


def _sum(terms: Tensor, dims: tuple[int, ...]) -> Tensor:
    """Its bits do not depend on the count of threads, so that replicas stay identical.

    Threads split a lone sum among them, but each of several sums goes to one thread.
    """
    count = terms.numel()
    is_lone = count == math.prod(terms.shape[dim] for dim in dims)
    if not (is_lone and terms.is_cpu and count >= 2 * _SERIAL_SUM):
        return terms.sum(dims, keepdim=True)
    blocks, rest = terms.reshape(-1).tensor_split([count - count % _SERIAL_SUM])
    total = blocks.view(-1, _SERIAL_SUM).sum(1).sum()
    return (total + rest.sum() if len(rest) else total).view([1] * terms.ndim)
