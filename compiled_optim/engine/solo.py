"""One large tensor, updated where it lies from a gradient that is read where it lies."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from . import memory
from .batch import GRAD, WEIGHT, Batch, Grads
from .geometry import BLOCK, LAUNCH_TILES, TILE_ROWS, Span, memory_order, round_up
from .lowering import Stage
from .recorder import Ref
from .slot import Slot, is_aligned


class Solo(Batch):
    def __init__(self, slot: Slot, first: int, compiled: bool, state: Mapping[str, Any]) -> None:
        super().__init__([slot], first, compiled)
        program, weight = self.program, slot.weight
        self._slot, self._order = slot, memory_order(weight)
        self._grad: Tensor | None = None
        self._given_grad: Tensor | None = None
        self._grad_spans: dict[Span, Tensor] = {}

        self.buffers[WEIGHT] = weight
        for name, spec in program.states.items():
            if spec.per == "element":
                ref = program.state_ref(name)
                home: Any = state.get(name)
                # State that already has the right form stays, so a rebuild needs no second copy.
                if not (self._can_use(home, program.dtypes[ref]) and memory.fills_storage(home)):
                    home = memory.zeros_like(weight, program.dtypes[ref])
                slot.homes[name] = self.buffers[ref] = home.detach()

        self.spans, rest = self._lay_out()
        # A last block that the tensor does not fill is staged, since a kernel reads all of it.
        self._tail = rest if program.form.flat else None
        self._tail_blocks: dict[Ref, Tensor] = {}
        self.first_tiles = [0]
        self.tiles = self.spans[-1].first_tile + self.spans[-1].shape[0]

    def load(self, grads: Grads) -> None:
        grad = self._given_grad = grads[self._slot.ordinal]
        assert grad is not None
        dtype = self.program.dtypes[GRAD]
        self._grad = grad
        if not self._can_use(grad, dtype):
            self._grad = torch.empty_like(self._slot.weight, dtype=dtype).copy_(grad)
        # Made now, since Python is several times slower after a kernel has swept the caches.
        self._grad_spans = {span: span.of(self._grad) for span in self.spans if span != self._tail}
        if self._tail:
            memory.copy_pairs([self._tail_pair(ref) for ref in self._tail_blocks])

    def run(self, stages: Sequence[int]) -> None:
        for number in stages:
            self._run_stage(number, self.program.stages[number])

    def _run_stage(self, number: int, stage: Stage) -> None:
        # Column sums of each tile are added up at once, so their memory is only borrowed.
        partials = {
            Ref("column_partial", name): self._new_partials()
            for name in (stage.named("column_partial") if self.program.form.columns else ())
        }
        for span, launch in self.launches[number]:
            if span is None or span is self._tail:
                launch()
            else:
                tiles = {ref: span.tiles_of(partial) for ref, partial in partials.items()}
                launch({GRAD: self._grad_spans[span], **tiles})
        for ref, partial in partials.items():
            torch.sum(partial, 0, keepdim=True, out=self.buffers[Ref("column_total", ref.name)])

    def finish(self) -> None:
        assert self._grad is not None and self._given_grad is not None
        target = self.program.target
        if self._tail:
            written = [ref for ref in self._tail_blocks if ref.role in (target, "element_state")]
            memory.copy_pairs([self._tail_pair(ref)[::-1] for ref in written])
        if target == "grad" and self._grad is not self._given_grad:
            self._given_grad.copy_(self._grad)
        self._grad = self._given_grad = None
        self._grad_spans = {}

    def _lay_out(self) -> tuple[list[Span], Span | None]:
        form = self.program.form
        first, middle, last = self._slot.folded
        if form.flat:
            rows, (whole, left) = 1, divmod(self._slot.weight.numel(), BLOCK)
        else:
            rows = TILE_ROWS if form.columns else 1
            whole, left = divmod(first, rows)
        spans = list(Span(0, 0, (whole, rows, middle, last)).split(self.limit))
        if not left:
            return spans, None
        shape = (1, 1 if form.flat else left, middle, last)
        rest = Span(round_up(whole, LAUNCH_TILES), whole * rows * middle * last, shape)
        return [*spans, rest], rest

    def _elements(self, ref: Ref, span: Span) -> Tensor:
        if span is self._tail:
            if ref not in self._tail_blocks:
                dtype = self.program.dtypes[ref]
                self._tail_blocks[ref] = torch.zeros(span.shape, dtype=dtype, device=self.device)
            return self._tail_blocks[ref]
        if ref in self.buffers:
            return span.of(self.buffers[ref])
        # A stand-in with the right sizes, which `run` replaces.
        shape = span.shape if ref == GRAD else (span.shape[0], 1, *span.shape[2:])
        return torch.empty(shape, device="meta")

    def _per_tile(self, role: str, span: Span) -> Tensor:
        tiles, rows, middle, last = span.shape
        if role == "start":
            start = torch.arange(tiles, device=self.device) * (rows * middle * last) + span.start
            return start.to(torch.int32)
        valid = self._slot.weight.numel() - span.start if span is self._tail else BLOCK
        value = valid if role == "valid" else 0
        return torch.full((tiles,), value, dtype=torch.int32, device=self.device)

    def _tail_pair(self, ref: Ref) -> tuple[Tensor, Tensor]:
        whole = self._grad if ref == GRAD else self.buffers[ref]
        assert whole is not None and self._tail is not None
        size = (whole.numel() - self._tail.start,)
        block = memory.window(self._tail_blocks[ref], 0, size, (1,))
        return block, memory.window(whole, self._tail.start, size, (1,))

    def _new_partials(self) -> Tensor:
        first, middle, last = self._slot.folded
        partials = torch.empty(self.tiles, 1, middle, last, dtype=self.compute, device=self.device)
        if first % TILE_ROWS:  # no launch writes the tiles that align the last one
            partials[first // TILE_ROWS :] = 0
        return partials

    def _can_use(self, tensor: Any, dtype: torch.dtype) -> bool:
        """Whether a kernel may read the tensor's memory side by side with the weight's."""
        weight = self._slot.weight
        return (
            type(tensor) is Tensor
            and tensor.dtype == dtype
            and tensor.shape == weight.shape
            and tensor.device == self.device
            and tensor.layout == torch.strided
            and (tensor.stride() == weight.stride() or tensor.permute(self._order).is_contiguous())
            and is_aligned(tensor)
        )
