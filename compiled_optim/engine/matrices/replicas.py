"""Lets ranks that hold equal tensors each run a matrix function on a part of a batch."""

from typing import Any

import torch.distributed as dist

from compiled_optim.compiler.calls import MatrixCall

from .invoke import Tensors, invoke


def invoke_in_parts(group: Any, call: MatrixCall, tensors: Tensors) -> None:
    """Every rank ends with the same bits, since each result is computed once."""
    count, ranks = len(tensors[call.outputs[0]]), group.size()
    each = -(-count // ranks)
    own = slice(group.rank() * each, (group.rank() + 1) * each)
    invoke(call, {ref: tensor[own] for ref, tensor in tensors.items()})
    for target in map(tensors.__getitem__, call.outputs):
        if count == 1:  # gathering would take memory for as many matrices as there are ranks
            result = target.contiguous()
            dist.broadcast(result, group=group, group_src=0)
            target.copy_(result)
            continue
        sent = target.new_zeros(each, *target.shape[1:])
        sent[: len(target[own])] = target[own]
        received = target.new_empty(ranks, *sent.shape)
        dist.all_gather(list(received), sent, group=group)
        target.copy_(received.flatten(0, 1)[:count])
