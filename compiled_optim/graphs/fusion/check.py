"""Compares a compiled segment with the operations that it is from, on the data of a real call."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from compiled_optim._torch import modes
from compiled_optim.graphs.arena import Arena
from compiled_optim.graphs.rehearsal import bind
from compiled_optim.graphs.script import Buffer, Operand, map_operands, operands_in

from .segments import Segment

# Rounding may tip a ReLU or a maximum over, so these are far wider than a format's precision.
_TOLERANCE, _TOLERANCE_IN_16_BITS = 0.02, 0.25


class Reference:
    """Making one runs the segment's own operations, which write only to memory of their own."""

    def __init__(
        self, segment: Segment, tensor_of: Callable[[Operand], Tensor], device: torch.device
    ) -> None:
        ops = [op for op in segment.ops if not op.is_view]
        written = operands_in([op.written for op in ops])
        changed, twins = {operand.buffer for operand in written}, {}
        for operand in operands_in(ops):
            if (buffer := operand.buffer) not in twins:
                storage = modes.storage_of(tensor_of(operand)) if buffer in segment.filled else None
                storage = storage.clone() if storage is not None and buffer in changed else storage
                twins[buffer] = Buffer(buffer.nbytes, device, storage)

        def twin(operand: Operand) -> Operand:
            return replace(operand, buffer=twins[operand.buffer])

        results = dict.fromkeys([*written, *operands_in([op.results for op in ops])])
        self._results = [each for each in results if each.buffer in segment.needed]
        self._names = {x: modes.facts_of(op.op).name for op in ops for x in operands_in(op[3:5])}
        steps = [op._replace(**map_operands(twin, _operands_of(op))) for op in ops]
        arena = Arena([*map(operands_in, steps), [*map(twin, self._results)]], device)
        for step in steps:
            bind(step, arena.tensor)()
        self._expected = [arena.tensor(twin(each)) for each in self._results]
        self._tensor_of = tensor_of
        is_narrow = any(
            x.dtype.is_floating_point and x.dtype.itemsize < 4 for x in operands_in(ops)
        )
        self._tolerance = _TOLERANCE_IN_16_BITS if is_narrow else _TOLERANCE

    def difference(self) -> str | None:
        """After the compiled code has run. If that is wrong, the right results take its place."""
        found = [*map(self._tensor_of, self._results)]
        sizes = [_size(each) for each in self._expected if each.is_floating_point()]
        # A gradient that cancels to nothing is all rounding, so it is measured by its fellows.
        floor = 1e-3 * max(sizes, default=0.0)
        for operand, one, other in zip(self._results, found, self._expected, strict=True):
            if not _agree(one, other, self._tolerance, floor):
                modes.copy_each(found, self._expected)
                return f"the result of {self._names[operand]}, of shape {list(operand.shape)}"
        return None


def _operands_of(op: object) -> dict[str, object]:
    return {name: getattr(op, name) for name in ("args", "kwargs", "results", "written")}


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
