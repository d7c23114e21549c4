"""Compares a compiled segment with the operations that it is from, on the data of a real call."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from compiled_optim._torch import modes
from compiled_optim.graphs.operations.script import Buffer, Op, TensorRef, operands_in
from compiled_optim.graphs.replay.arena import Arena
from compiled_optim.graphs.replay.rehearsal import bind

from .segments import Segment

# Rounding may tip a ReLU or a maximum over, so these are far wider than a format's precision.
_TOLERANCE = 0.02
_TOLERANCE_IN_16_BITS = 0.25


class SegmentCheck:
    """Making one runs the segment's own operations, which write only to memory of their own."""

    def __init__(
        self, segment: Segment, tensor_of: Callable[[TensorRef], Tensor], device: torch.device
    ) -> None:
        self._tensor_of = tensor_of
        ops = [op for op in segment.ops if not op.is_view]
        twins = _twin_buffers(ops, segment, tensor_of, device)

        def twin(operand: TensorRef) -> TensorRef:
            return replace(operand, buffer=twins[operand.buffer])

        written = operands_in([op.written for op in ops])
        returned = operands_in([op.results for op in ops])
        results = dict.fromkeys(written + returned)
        self._results = [each for each in results if each.buffer in segment.needed]
        # The operator that has last written each result.
        self._names = {
            operand: modes.facts_of(op.op).name
            for op in ops
            for operand in operands_in(op.results, op.written)
        }

        steps = [op.with_operands(twin) for op in ops]
        twin_results = [twin(each) for each in self._results]
        arena = Arena([operands_in(step) for step in steps] + [twin_results], device)
        for step in steps:
            bind(step, arena.tensor)()
        self._expected = [arena.tensor(each) for each in twin_results]

        dtypes = {operand.dtype for operand in operands_in(ops)}
        is_narrow = any(dtype.is_floating_point and dtype.itemsize < 4 for dtype in dtypes)
        self._tolerance = _TOLERANCE_IN_16_BITS if is_narrow else _TOLERANCE

    def difference(self) -> str | None:
        """After the compiled code has run. If that is wrong, the right results take its place."""
        found = list(map(self._tensor_of, self._results))
        sizes = [_size(each) for each in self._expected if each.is_floating_point()]
        # A gradient that cancels to nothing is all rounding, so it is measured by the others.
        floor = 1e-3 * max(sizes, default=0.0)
        for operand, one, other in zip(self._results, found, self._expected, strict=True):
            if not _agree(one, other, self._tolerance, floor):
                modes.copy_each(found, self._expected)
                return f"the result of {self._names[operand]}, of shape {list(operand.shape)}"
        return None


def _twin_buffers(
    ops: list[Op], segment: Segment, tensor_of: Callable[[TensorRef], Tensor], device: torch.device
) -> dict[Buffer, Buffer]:
    """For each buffer another with the same contents, which the operations may overwrite."""
    changed = {operand.buffer for operand in operands_in([op.written for op in ops])}
    twins = {}
    for operand in operands_in(ops):
        buffer = operand.buffer
        if buffer in twins:
            continue
        storage = None
        if buffer in segment.filled:
            storage = modes.storage_of(tensor_of(operand))
            if buffer in changed:
                storage = storage.clone()
        twins[buffer] = Buffer(buffer.nbytes, device, storage)
    return twins


def _size(tensor: Tensor) -> float:
    """The root mean square of its finite elements."""
    finite = tensor.nan_to_num(0.0, 0.0, 0.0)
    wide = torch.float64 if tensor.dtype == torch.float64 else torch.float32
    return float(torch.linalg.vector_norm(finite, dtype=wide)) / max(tensor.numel(), 1) ** 0.5


def _agree(found: Tensor, expected: Tensor, tolerance: float, floor: float) -> bool:
    if not found.is_floating_point():
        return int((found != expected).sum()) <= 2 + tolerance * found.numel()
    strays = int((found.isfinite() != expected.isfinite()).sum())
    is_close = _size(found - expected) <= tolerance * (_size(expected) + floor)
    # Where a number overflows depends on the order of a sum.
    return is_close and (strays <= tolerance * found.numel() or not expected.isfinite().all())
