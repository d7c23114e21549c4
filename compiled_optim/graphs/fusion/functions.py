"""Makes a function of tensors out of a segment, for Inductor to trace. This runs in the worker."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch import modes
from compiled_optim.graphs.operations.script import Op, TensorRef, map_operands, operands_in

from .segments import SegmentSource

aten: Any = torch.ops.aten
_MOST_TERMS = 2**20


class SegmentFunction:
    """It takes a tensor for each of `inputs`, and returns one for each of `outputs`."""

    def __init__(self, source: SegmentSource, device: torch.device) -> None:
        self._source = source
        self._device = device
        self._ops = [op._replace(op=modes.operator_named(op.op)) for op in source.ops]
        self._work = [op for op in self._ops if not op.is_view]
        self._views = self._find_views()
        self._bases = self._find_bases()
        self.outputs = [self._bases[buffer] for buffer in source.kept]
        self._input_of = self._group_inputs()
        self.inputs = list(dict.fromkeys(self._input_of.values()))

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        self._values = dict(zip(self.inputs, inputs, strict=True))
        for op in self._work:
            args, kwargs = map_operands(self._value, (op.args, op.kwargs))
            results = modes.tensors_in(_call(op.op, args, kwargs, self._device))
            for operand, result in _pairs(op.results, results):
                if self._bases.get(operand.buffer) == operand and operand not in self._values:
                    self._values[operand] = _laid_out(result, operand)
        return tuple(self._values[operand] for operand in self.outputs)

    def _find_views(self) -> dict[TensorRef, Op]:
        """For each view, the first operation that has made it."""
        views: dict[TensorRef, Op] = {}
        for op in self._ops:
            if op.is_view:
                for result in operands_in(op.results):
                    if result not in operands_in(op.args) and op.args[0].buffer == result.buffer:
                        views.setdefault(result, op)
        return views

    def _find_bases(self) -> dict[Any, TensorRef]:
        """For each buffer that is made here, the tensor that all others are views of."""
        bases: dict[Any, TensorRef] = {}
        for op in self._work:
            arguments = operands_in(op.args, op.kwargs)
            for operand in arguments + operands_in(op.results):
                if operand.buffer in self._source.made and operand.buffer not in bases:
                    is_argument = operand in arguments
                    bases[operand.buffer] = self._whole(operand) if is_argument else operand
        return bases

    def _value(self, operand: TensorRef, ancestors: tuple[TensorRef, ...] = ()) -> Tensor:
        if operand in self._values:
            return self._values[operand]
        base = self._input_of.get(operand) or self._bases[operand.buffer]
        view = self._views.get(operand)
        if operand == base:  # `empty` has made it
            value = torch.empty_strided(
                base.shape, base.strides, dtype=base.dtype, device=self._device
            )
        elif view is None or operand in ancestors or not _is_repeatable(view):
            value = _view_within(self._value(base), base, operand)
        else:
            whole = self._value(view.args[0], (*ancestors, operand))
            results = modes.tensors_in(view.op(whole, *view.args[1:], **view.kwargs))
            value = results[operands_in(view.results).index(operand)]
        self._values[operand] = value
        return value

    def _whole(self, operand: TensorRef) -> TensorRef:
        count = self._source.sizes[operand.buffer] // operand.dtype.itemsize  # type: ignore[call-overload]
        if _span(operand) == (0, count * operand.dtype.itemsize) and _is_dense(operand):
            return operand
        return TensorRef(operand.buffer, 0, (count,), (1,), operand.dtype)

    def _group_inputs(self) -> dict[TensorRef, TensorRef]:
        """The input that each operand comes from. Those that overlap a written one share it."""
        by_buffer = defaultdict(list)
        for operand in dict.fromkeys(operands_in(self._work)):
            if operand.buffer not in self._source.made:
                by_buffer[operand.buffer].append(operand)
        written = set(operands_in([op.written for op in self._work]))
        found = {}
        for operands in by_buffer.values():
            for group in _overlapping(operands):
                is_shared = len(group) > 1 and not written.isdisjoint(group)
                found.update({each: _covering(group) if is_shared else each for each in group})
        return found


def _call(op: Any, args: Any, kwargs: Any, device: torch.device) -> Any:
    """Call an operator, or in its place operations that Inductor fuses better."""
    if op is aten._foreach_norm.Scalar and device.type == "cpu":  # it would be a loop in ATen
        return [torch.linalg.vector_norm(each, *args[1:2], **kwargs) for each in args[0]]
    if op in (aten.mm.default, aten.addmm.default) and not kwargs and _is_small(*args[-2:]):
        product = (aten.unsqueeze(args[-2], 1) * aten.t(args[-1])).sum(2)
        return product if op is aten.mm.default else product + args[0]
    if op in (aten.scatter_add.default, aten.scatter_add_.default) and _adds_one_each(*args):
        total = _add_one_each(*args)
        return total if op is aten.scatter_add.default else args[0].copy_(total)
    return modes.with_honest_schema(op, args, kwargs)


def _is_small(left: Tensor, right: Tensor) -> bool:
    """Whether a GPU's product is no more than a launch. As a sum, it fuses with its neighbours."""
    is_few = 0 < left.numel() * right.shape[1] <= _MOST_TERMS
    return is_few and left.is_cuda and left.dtype == torch.float32


def _adds_one_each(target: Tensor, dim: int, index: Tensor, source: Tensor) -> bool:
    """As in the backward pass of a chosen action's probability, which then needs no atomics."""
    shape = [1 if at == dim % target.ndim else size for at, size in enumerate(target.shape)]
    return target.ndim > 0 and list(index.shape) == shape == list(source.shape)


def _add_one_each(target: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    places = torch.arange(target.shape[dim], device=target.device)
    places = places.view(-1, *[1] * (target.ndim - 1 - dim % target.ndim))
    return torch.where(places == index, target + source, target)


def _pairs(operands: Any, results: list[Tensor]) -> list[tuple[TensorRef, Tensor]]:
    """An operator may leave out what was not asked for, or give it on one device only."""
    wanted = operands_in(operands)
    return list(zip(wanted, results, strict=False)) if len(results) >= len(wanted) else []


def _is_repeatable(view: Op) -> bool:
    """False for views that change a tensor itself, or that count from the start of its storage."""
    name = modes.facts_of(view.op).name
    return not (name.endswith("_") or name == "as_strided" or len(operands_in(view.args)) > 1)


def _laid_out(tensor: Tensor, operand: TensorRef) -> Tensor:
    """The recorded views need the recorded strides, which a traced operator may not give."""
    steps = zip(tensor.shape, tensor.stride(), operand.strides, strict=False)
    is_same = tensor.shape == operand.shape and all(n < 2 or a == b for n, a, b in steps)
    if is_same and tensor.dtype == operand.dtype:
        return tensor
    empty = tensor.new_empty_strided(operand.shape, operand.strides, dtype=operand.dtype)
    return empty.copy_(tensor) if tensor.numel() and empty.numel() else empty


def _span(operand: TensorRef) -> tuple[int, int]:
    """Its first byte, and the one after its last."""
    steps = zip(operand.shape, operand.strides, strict=True)
    length = 0 if 0 in operand.shape else 1 + sum((size - 1) * stride for size, stride in steps)
    itemsize = operand.dtype.itemsize
    return operand.offset * itemsize, (operand.offset + length) * itemsize


def _order(operand: TensorRef) -> list[int]:
    """Its dimensions, from the outermost in memory."""
    return sorted(range(len(operand.shape)), key=lambda dim: -operand.strides[dim])


def _is_dense(operand: TensorRef) -> bool:
    step = 1
    for dim in reversed(_order(operand)):
        if operand.shape[dim] > 1 and operand.strides[dim] != step:
            return False
        step *= operand.shape[dim]
    return True


def _overlapping(operands: list[TensorRef]) -> list[list[TensorRef]]:
    groups: list[list[TensorRef]] = []
    end = -1
    for operand in sorted(operands, key=_span):
        if _span(operand)[0] >= end:
            groups.append([])
        groups[-1].append(operand)
        end = max(end, _span(operand)[1])
    return groups


def _covering(group: list[TensorRef]) -> TensorRef:
    """One dense operand whose memory holds all of these."""
    start = min(_span(each)[0] for each in group)
    end = max(_span(each)[1] for each in group)
    if whole := next((x for x in group if _span(x) == (start, end) and _is_dense(x)), None):
        return whole
    dtype = min((each.dtype for each in group), key=lambda dtype: dtype.itemsize)
    count = (end - start) // dtype.itemsize
    return TensorRef(group[0].buffer, start // dtype.itemsize, (count,), (1,), dtype)


def _view_within(tensor: Tensor, base: TensorRef, operand: TensorRef) -> Tensor:
    """`tensor` is the dense `base`, and the result is `operand` in the same memory."""
    start, end = (byte - _span(base)[0] for byte in _span(operand))
    size = base.dtype.itemsize
    flat = tensor.permute(_order(base)).view(-1)[start // size : -(-end // size)]
    if operand.dtype != base.dtype:
        flat = flat.view(operand.dtype)
    if not _is_dense(operand):
        return flat.as_strided(operand.shape, operand.strides)
    order = _order(operand)
    inverse = sorted(range(len(order)), key=order.__getitem__)
    return flat.view([operand.shape[dim] for dim in order]).permute(inverse)
