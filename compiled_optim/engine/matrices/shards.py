"""Brings each of a batch's sharded tensors whole to one rank, and the results back."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from compiled_optim._torch import private, replication
from compiled_optim.compiler.calls import MatrixCall, leaves
from compiled_optim.engine.storage.sharding import Sharding

from .invoke import Tensors, invoke, unstacked


class Shards:
    """Elementwise values are sharded as the weight is. Every rank has all matrix state."""

    def __init__(self, param: Any, sharding: Sharding, name: str) -> None:
        self._sharding, self._shape = sharding, param.shape
        mesh, split = sharding
        self._sizes = [mesh.size(dim) for dim in split]
        self._rank = replication.shard_number(param)
        placements = [param.placements[dim] for dim in split]
        self._splits_first_only = all(placement.dim == 0 for placement in placements)
        boxes = replication.boxes_of(param.shape, placements, self._sizes)
        if boxes is None or _shape_of(boxes[self._rank]) != private.local_shard(param).shape:
            raise ValueError(
                f"{name} has the placements {param.placements}, but this optimizer needs whole "
                "matrices, which it can gather only from shards that are each one block"
            )
        self._boxes = boxes
        self._longest = max(math.prod(_shape_of(box)) for box in boxes)

    def invoke(self, call: MatrixCall, tensors: Tensors) -> None:
        count = len(tensors[call.outputs[0]])
        if call.is_stack and self._splits_first_only:  # each rank holds whole matrices
            own: Any = (slice(None), self._boxes[self._rank][0])
            local = {ref: t[own] if ref.unit == "shaped" else t for ref, t in tensors.items()}
            unstacked(invoke, call, local, first=own[1].start)
        else:
            each = -(-count // len(self._boxes))
            own = slice(self._rank * each, (self._rank + 1) * each)
            local, read = {ref: t[own] for ref, t in tensors.items()}, set(leaves(call.operands))
            for ref in (ref for ref in tensors if ref.unit == "element"):
                local[ref] = tensors[ref].new_empty(len(local[ref]), *self._shape)
                if ref in read:
                    self._gather(tensors[ref], local[ref], each)
            unstacked(invoke, call, local)
        for ref in call.outputs:
            if ref.unit == "shaped":
                everyones = tensors[ref].new_zeros(tensors[ref].shape)
                everyones[own] = local[ref]
                self._sharding.join_shards(everyones, is_max=False)
                tensors[ref].copy_(everyones)
            elif local[ref] is not tensors[ref]:
                self._scatter(local[ref], tensors[ref], each)

    def _gather(self, shards: Tensor, wholes: Tensor, each: int) -> None:
        parts = shards.new_zeros(len(self._boxes), each, self._longest)
        _front(parts.flatten(0, 1), shards.shape).copy_(shards)
        private.copy_each(*self._pieces(wholes, self._swap(parts)))

    def _scatter(self, wholes: Tensor, shards: Tensor, each: int) -> None:
        parts = shards.new_zeros(len(self._boxes), each, self._longest)
        private.copy_each(*reversed(self._pieces(wholes, parts)))
        shards.copy_(_front(self._swap(parts).flatten(0, 1), shards.shape))

    def _pieces(self, wholes: Tensor, parts: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Each rank's elements: in the whole tensors, and in what it sends or gets."""
        blocks = [wholes[:, *box] for box in self._boxes]
        return blocks, [_front(p, block.shape) for p, block in zip(parts, blocks, strict=True)]

    def _swap(self, parts: Tensor) -> Tensor:
        """Send `parts[i]` to rank i, along one mesh dimension after another."""
        mesh, split = self._sharding
        # Offloaded shards are on the CPU, where the backend of a CUDA mesh cannot reach them.
        held = (parts.to(mesh.device_type) if parts.is_cpu else parts).unflatten(0, self._sizes)
        for axis, dim in enumerate(split):
            sent = held.movedim(axis, 0).contiguous()
            received = torch.empty_like(sent)
            dist.all_to_all_single(received, sent, group=mesh.get_group(dim))
            held = received.movedim(0, axis)
        return held.reshape(parts.shape).to(parts.device)


def _shape_of(box: Sequence[slice]) -> tuple[int, ...]:
    return tuple(side.stop - side.start for side in box)


def _front(rows: Tensor, shape: Sequence[int]) -> Tensor:
    """The first elements of the first rows, viewed as `shape`."""
    return rows[: shape[0], : math.prod(shape[1:])].view(shape)
