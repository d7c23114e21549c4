"""Calls a matrix function on whole tensors, and puts what it returns in their place."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from compiled_optim.compiler.calls import MatrixCall, leaves, map_leaves, share_storage
from compiled_optim.compiler.draws import BatchNoise
from compiled_optim.compiler.noise import key_of
from compiled_optim.compiler.operands import Ref, Role

# All that a call reads and writes, each with the batch as its first dimension.
Tensors = Mapping[Ref, Tensor]
Invoke = Callable[[MatrixCall, Tensors], None]


def invoke(call: MatrixCall, tensors: Tensors) -> None:
    targets = [tensors[ref] for ref in call.outputs]
    if not len(targets[0]):
        return
    noise = {ref: BatchNoise(tensors[ref], dtype) for ref, dtype in call.noise.items()}
    returned = call.function(*map_leaves({**tensors, **noise}.__getitem__, call.operands))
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


def unstacked(inner: Invoke, call: MatrixCall, tensors: Tensors, first: int = 0) -> None:
    """Make each matrix of a stack a member of the batch. A shard of it starts at `first`."""
    if not call.is_stack:
        return inner(call, tensors)
    count = tensors[call.outputs[0]].shape[1]
    flat = {
        ref: whole.repeat_interleave(count, 0) if ref.role is Role.VALUE else whole.flatten(0, 1)
        for ref, whole in tensors.items()
    }
    for ref in call.noise:
        places = torch.arange(first, first + count, device=tensors[ref].device)
        flat[ref] = key_of(tensors[ref].view(-1, 1), places).flatten()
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
