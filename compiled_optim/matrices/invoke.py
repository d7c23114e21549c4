"""Calls a matrix function on whole tensors, and puts what it returns in their place."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor

from ..compiler.calls import MatrixCall, leaves, map_leaves, share_storage
from ..compiler.operands import Ref, Role

# All that a call reads and writes, each with the batch as its first dimension.
Tensors = Mapping[Ref, Tensor]
Invoke = Callable[[MatrixCall, Tensors], None]


def invoke(call: MatrixCall, tensors: Tensors) -> None:
    targets = [tensors[ref] for ref in call.outputs]
    if not len(targets[0]):
        return
    returned = call.function(*map_leaves(tensors.__getitem__, call.operands))
    results = list(leaves([*returned] if isinstance(returned, Iterator) else returned))
    needed, found = [tuple(target.shape) for target in targets], list(map(_describe, results))
    if found != needed:
        raise ValueError(
            f"the matrix function {call.function!r} must return its results and then the state "
            f"that it writes into, with the shapes {needed}, not {found}"
        )
    copies = [
        (target, result.clone() if any(share_storage(result, t) for t in targets) else result)
        for target, result in zip(targets, results, strict=True)
        if not _is_same(result, target)
    ]
    for target, result in copies:
        target.copy_(result)


def unstacked(inner: Invoke, call: MatrixCall, tensors: Tensors) -> None:
    """Make each matrix of a stack a member of the batch."""
    if not call.is_stack:
        return inner(call, tensors)
    count = tensors[call.outputs[0]].shape[1]
    flat = {
        ref: whole.repeat_interleave(count, 0) if ref.role is Role.VALUE else whole.flatten(0, 1)
        for ref, whole in tensors.items()
    }
    inner(call, flat)
    for ref in call.outputs:
        if not share_storage(flat[ref], tensors[ref]):
            tensors[ref].copy_(flat[ref].view(tensors[ref].shape))


def _describe(result: Any) -> Any:
    return tuple(result.shape) if isinstance(result, Tensor) else result


def _is_same(one: Tensor, other: Tensor) -> bool:
    """Whether two tensors of one shape are the same view."""
    steps = zip(one.shape, one.stride(), other.stride(), strict=True)
    return one.data_ptr() == other.data_ptr() and all(n < 2 or a == b for n, a, b in steps)
