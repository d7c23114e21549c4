"""Tensors that one kernel launch covers: what a pack of small ones and one large one share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from . import geometry
from .geometry import Span
from .kernels import Kernel
from .lowering import Stage
from .memory import window
from .precision import compute_dtype
from .recorder import Ref
from .slot import Slot

# Gradients by ordinal; None where there is none.
Grads = Sequence[Any] | Mapping[int, Any]


class Gathered(dict[int, Any]):
    """The gradients of large tensors, when the small ones are in their buffers already."""


GRAD, WEIGHT, ACTIVE = Ref("grad"), Ref("weight"), Ref("active")


class Launch:
    """A kernel with its arguments, some of which may be replaced before each call."""

    def __init__(self, stage: Stage, kernel: Kernel, operands: Sequence[Tensor]) -> None:
        self._function, self._arguments = kernel.function, kernel.arrange(operands)
        self._places = {
            stage.refs[index]: place
            for place, (index, dim) in enumerate(kernel.arguments)
            if dim is None
        }

    def __call__(self, late: Mapping[Ref, Tensor] | None = None) -> None:
        # A copy: the kernel empties it, and no gradient may be kept alive after the step.
        arguments = self._arguments.copy()
        if late:
            for ref, operand in late.items():
                if ref in self._places:
                    arguments[self._places[ref]] = operand
        self._function(arguments)


class Batch(ABC):
    """`first` is the place of the first slot in its cohort's per-tensor vectors."""

    spans: list[Span]
    # The first tile of each slot, and the number of tiles in all.
    first_tiles: list[int]
    tiles: int
    # Which of the slots have a gradient, and whether all have.
    present: Sequence[bool] = ()
    complete = False

    def __init__(self, slots: Sequence[Slot], first: int, compiled: bool) -> None:
        self.slots, self.first = slots, first
        self.program, self.device = slots[0].program, slots[0].weight.device
        self.limit = (
            geometry.COMPILED_LAUNCH if compiled else geometry.EAGER_LAUNCH[self.device.type]
        )
        self.compute = compute_dtype(slots[0].weight.dtype)
        self.buffers: dict[Ref, Tensor] = {}
        self.launches: dict[int, list[tuple[Span | None, Launch]]] = {}
        self._tile_operands: dict[tuple[Ref, Span], Tensor] = {}
        self._allocate_columns()

    def grad_homes(self) -> dict[int, Tensor]:
        """Where gradients are gathered to, by ordinal."""
        return {}

    @abstractmethod
    def load(self, grads: Grads) -> None:
        """Take the optimizer's gradients, by ordinal. This writes no weight and no state."""

    @abstractmethod
    def finish(self) -> None:
        """Copy back what was updated away from its home, and let go of the gradients."""

    @abstractmethod
    def _elements(self, ref: Ref, span: Span) -> Tensor:
        """The span of the weight, the gradient or a piece of state."""

    @abstractmethod
    def _per_tile(self, role: str, span: Span) -> Tensor:
        """For each tile: its "member" of the batch, its "valid" elements or its "start"."""

    def run(self, stages: Sequence[int]) -> None:
        for number in stages:
            for _, launch in self.launches[number]:
                launch()

    def bind(self, number: int, stage: Stage, kernel: Kernel, outer: Mapping[Ref, Tensor]) -> None:
        """Prepare the launches of one stage. `outer` has the cohort's vectors."""
        spans: Sequence[Span | None] = [None] if stage.scope == "column" else self.spans
        self.launches[number] = [
            (span, Launch(stage, kernel, [self._operand(ref, span, outer) for ref in stage.refs]))
            for span in (spans if self.spans else [])
        ]

    def _operand(self, ref: Ref, span: Span | None, outer: Mapping[Ref, Tensor]) -> Tensor:
        if span is None and ref.role == "owner":
            end = self.first + len(self.slots)
            return torch.arange(self.first, end, dtype=torch.int32, device=self.device)
        if span is not None:
            if ref.role in ("weight", "grad", "element_state", "column_partial"):
                return self._elements(ref, span)
            if ref.role == "tensor_partial":
                return span.tiles_of(outer[ref])
            if ref.role in ("owner", "member", "valid", "start", "slice_total", "row_total"):
                if (ref, span) not in self._tile_operands:
                    self._tile_operands[ref, span] = self._new_tile_operand(ref.role, span)
                return self._tile_operands[ref, span]
        return self.buffers[ref] if ref in self.buffers else outer[ref]

    def _new_tile_operand(self, role: str, span: Span) -> Tensor:
        if role == "owner":
            return self._per_tile("member", span) + self.first
        if not role.endswith("_total"):
            return self._per_tile(role, span)
        tiles, rows, middle, _ = span.shape
        shape = (tiles, rows, middle if role == "row_total" else 1, 1)
        return torch.zeros(shape, dtype=self.compute, device=self.device)

    def _allocate_columns(self) -> None:
        program = self.program
        if not program.form.columns:
            return
        _, middle, last = self.slots[0].folded
        shape = (len(self.slots), 1, middle, last)
        for stage in program.stages:
            for ref, operand in zip(stage.refs, stage.source.operands, strict=True):
                if ref.role in ("column_total", "column_value"):
                    self.buffers[ref] = torch.zeros(shape, dtype=operand.dtype, device=self.device)
        for name, spec in program.states.items():
            if spec.per == "column":
                buffer = torch.zeros(shape, dtype=self.compute, device=self.device)
                self.buffers[program.state_ref(name)] = buffer
                for index, slot in enumerate(self.slots):
                    start, columns = index * middle * last, slot.weight.shape[1:]
                    slot.homes[name] = window(buffer, start, columns, slot.strides[1:])
