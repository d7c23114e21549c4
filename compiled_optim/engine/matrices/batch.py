"""Equal tensors whose matrix functions run together."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch import private
from compiled_optim.compiler.calls import CLOCK, MatrixCall, leaves, running
from compiled_optim.compiler.operands import WEIGHT, Ref, Role
from compiled_optim.compiler.precision import compute_dtype
from compiled_optim.engine.storage import memory
from compiled_optim.engine.storage.sharding import Sharding
from compiled_optim.engine.storage.slot import Slot

from .clock import Clock, When
from .group_reader import GroupReader
from .invoke import invoke, unstacked
from .replicas import invoke_in_parts
from .shards import Shards

# Places among a batch's slots, in the order of the parameters.
Members = Sequence[int]


class Batch:
    def __init__(
        self, slots: Sequence[Slot], vectors: Mapping[Ref, Tensor], sharding: Sharding | None
    ) -> None:
        first = slots[0]
        self.slots = slots
        self.device = first.device
        self.calls = first.program.matrix_functions
        self._vectors = vectors
        self._is_empty = not first.param.numel()
        self._compute = compute_dtype(first.program.dtypes[WEIGHT])
        self.everyone = sorted(range(len(slots)), key=lambda place: slots[place].param_index)
        self._is_distributed = sharding is not None
        self._shards = (
            Shards(first.param, sharding, first.name) if sharding and sharding.split else None
        )
        self.reads_group = any(call.reads_group for call in self.calls)
        self.reader = GroupReader(first.group, first.param.shape, self._compute, self.device)
        self._clock = Clock(slots) if CLOCK in first.program.states else None
        # For each call, the members that it is for in this step; and who shares the work.
        self._due: dict[int, Members] = {}
        self._sharers: Any = None
        # Those that have had a gradient last.
        self.present: Members = []
        self.follow_buffers()

    @property
    def is_periodic(self) -> bool:
        return self._clock is not None

    def follow_buffers(self) -> None:
        """The slots' state has other memory now."""
        self._views: dict[Ref, Tensor | None] = {}
        self.forget_counts()

    def forget_counts(self) -> None:
        if self._clock is not None:
            self._clock.forget()

    def open_step(self, statuses: bytes, process_group: Any) -> None:
        """Find the members that have a gradient, and the calls that are due for them."""
        self._sharers = process_group if process_group and process_group.size() > 1 else None
        self.present = list(compress(self.everyone, map(statuses.__getitem__, self.everyone)))
        self._due = self.find_due(self.present, 1, between_steps=False)

    def find_due(self, members: Members, ahead: int, between_steps: bool) -> dict[int, Members]:
        """The calls of one kind that have work in the step that is `ahead` of the last one."""
        if self._clock is None:
            return dict.fromkeys(range(len(self.calls)), members) if members else {}
        counts = self._clock.coming(members, self._whens(between_steps), ahead)
        return self._due_at(dict(zip(members, counts, strict=True)), between_steps)

    def count_step(self, members: Members) -> None:
        assert self._clock is not None
        self._clock.count_step(members)

    def after_step(self, members: Members) -> None:
        """Do the periodic work that follows the step that has been counted last."""
        assert self._clock is not None
        reached = self._clock.reached(members, self._whens(between_steps=True))
        self._due = self._due_at(reached, between_steps=True)
        for number in self._due:
            self.run(number)
        self._clock.look_ahead(members, self._whens(between_steps=False))

    def _whens(self, between_steps: bool) -> list[When]:
        return [
            call.when for call in self.calls if call.when and call.is_between_steps == between_steps
        ]

    def _due_at(self, counts: Mapping[int, int], between_steps: bool) -> dict[int, Members]:
        """`counts` has each member's count of updates."""
        due: dict[int, Members] = {}
        for number, call in enumerate(self.calls):
            if call.is_between_steps == between_steps:
                is_due = {n: call.when is None or call.when(n) for n in set(counts.values())}
                if chosen := [place for place, count in counts.items() if is_due[count]]:
                    due[number] = chosen
        return due

    def run(self, number: int) -> None:
        if number not in self._due or self._is_empty:
            return
        call, members = self.calls[number], self._due[number]
        refs = dict.fromkeys(leaves([call.operands, call.outputs, call.skip]))
        taken = {ref: self._take(ref, members) for ref in refs}
        tensors = {ref: self._widened(ref, held) for ref, (held, _) in taken.items()}
        token = running.set(self.reader if call.reads_group else None)
        try:
            with torch.autocast(self.device.type, enabled=False), torch.no_grad():
                self._invoke_unless_skipped(call, tensors)
                for ref in call.outputs:
                    held, is_view = taken[ref]
                    if not is_view:
                        self._put(ref, members, tensors[ref])
                    elif tensors[ref] is not held:
                        held.copy_(tensors[ref])
        finally:
            running.reset(token)

    def _widened(self, ref: Ref, held: Tensor) -> Tensor:
        """State that kernels keep narrow is widened, as it is for them."""
        is_elementwise_state = ref.role is Role.STATE and ref.unit == "element"
        return held.to(self._compute) if is_elementwise_state else held

    def _invoke_unless_skipped(self, call: MatrixCall, tensors: dict[Ref, Tensor]) -> None:
        guarded = [ref for ref in call.outputs if ref.role is Role.STATE] if call.skip else []
        work = tensors | {ref: tensors[ref].clone() for ref in guarded}
        if self._shards is not None:
            self._shards.invoke(call, work)
        elif self._is_shared(call):
            unstacked(partial(invoke_in_parts, self._sharers), call, work)
        else:
            unstacked(invoke, call, work)
        for old, new in ((tensors[ref], work[ref]) for ref in guarded):
            assert call.skip is not None
            is_skipped = tensors[call.skip].view(-1, *[1] * (old.ndim - 1)) != 0
            torch.where(is_skipped, old, new, out=old)

    def _is_shared(self, call: MatrixCall) -> bool:
        """On a CPU even a product's bits depend on the count of threads, so all calls are."""
        if self._sharers is None or self._is_distributed:
            return False
        return call.is_shared or self.device.type == "cpu"

    def _take(self, ref: Ref, members: Members) -> tuple[Tensor, bool]:
        """The members' tensors as one, and whether that is their own memory."""
        if ref not in self._views:
            with torch.inference_mode(False):
                self._views[ref] = self._view_of_all(ref)
        whole, run = self._views[ref], range(members[0], members[0] + len(members))
        if whole is not None and members == [*run]:
            return whole[run.start : run.stop], True
        parts = self._parts(ref) if whole is None else whole.unbind()
        return torch.stack([parts[place] for place in members]), False

    def _put(self, ref: Ref, members: Members, values: Tensor) -> None:
        parts = self._parts(ref)
        private.copy_each([parts[place] for place in members], values.unbind())

    def _parts(self, ref: Ref) -> Sequence[Tensor]:
        return [slot.buffers[ref] for slot in self.slots]

    def _view_of_all(self, ref: Ref) -> Tensor | None:
        if ref.role is Role.VALUE:
            return self._vectors[ref].view(-1, 1, 1)
        first, *others = parts = self._parts(ref)
        if any(part.stride() != first.stride() for part in others):
            return None
        flat = memory.stacked(parts, [first.numel()])
        if flat is None:
            return None
        return flat.as_strided((len(parts), *first.shape), (flat.stride(0), *first.stride()))
