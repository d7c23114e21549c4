"""Runs a rule's matrix functions on batches of equal matrices, in scratch that they all share."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from .._torch import private
from ..compiler.calls import MatrixCall
from ..compiler.operands import Ref, Role
from ..devices import kind_of
from ..storage.sharding import Sharding
from ..storage.slot import Slot


def batch_length(param: Tensor, sharding: Sharding | None) -> int:
    """How many tensors like this one make a batch. It is the same on all ranks."""
    ranks = sharding.mesh.size(*sharding.split) if sharding and sharding.split else 1
    return ranks * max(kind_of(param.device).matrix_batch // max(param.numel(), 1), 1)


def lend_scratch(cohorts: Sequence[Sequence[Slot]]) -> None:
    """Give each slot its place. Batches can share memory, as each runs from start to end."""
    users: dict[Any, list[Sequence[Slot]]] = {}
    for slots in cohorts:
        for ref in slots[0].program.refs(Role.MATRIX):
            users.setdefault((ref, slots[0].program.dtypes[ref], slots[0].device), []).append(slots)
    for (ref, dtype, device), batches in users.items():
        most = max(len(slots) * slots[0].numel for slots in batches)
        buffer = torch.zeros(max(most, 1), dtype=dtype, device=device)
        for slots in batches:
            rows = buffer[: len(slots) * slots[0].numel].view(len(slots), slots[0].numel)
            for slot, row in zip(slots, rows, strict=True):
                slot.buffers[ref] = row.as_strided(*slot.layout)


def rewrite(slots: Sequence[Slot], ref: Ref, statuses: bytes, sharding: Sharding | None) -> None:
    """Apply the function to the scratch of the slots that are not idle."""
    first: Any = slots[0]
    call = first.program.matrix_functions[ref.name]
    dim = first.param.placements[sharding.split[0]].dim if sharding and sharding.split else None
    with torch.autocast(first.device.type, enabled=False), torch.no_grad():
        # A shard of a stack holds whole matrices.
        if sharding is None or dim is None or (dim == 0 and call.is_stack):
            for batch in _batches(slots, ref, statuses):
                _apply(call, batch)
        elif present := [slot for slot, status in zip(slots, statuses, strict=True) if status]:
            present.sort(key=lambda slot: slot.param_index)
            shards = [slot.buffers[ref].movedim(dim, 0) for slot in present]
            _apply_across_ranks(call, shards, dim, first.param.shape[dim], sharding)


def _batches(slots: Sequence[Slot], ref: Ref, statuses: bytes) -> Iterator[Tensor]:
    start, (shape, strides) = 0, slots[0].layout
    for is_present, run in groupby(statuses, bool):
        count = len(bytes(run))
        if is_present:
            yield slots[start].buffers[ref].as_strided((count, *shape), (slots[0].numel, *strides))
        start += count


def _apply(call: MatrixCall, tensors: Tensor) -> None:
    """Half a batch at a time, which halves whatever memory the function needs of its own."""
    if not tensors.numel():
        return
    function, is_stack = call
    whole = tensors.flatten(0, 1) if is_stack else tensors.flatten(2)
    for matrices in whole.chunk(2 if whole.itemsize > 2 else 1):
        result = function(matrices)
        if not isinstance(result, Tensor) or result.shape != matrices.shape:
            found = tuple(result.shape) if isinstance(result, Tensor) else result
            raise ValueError(
                f"the matrix function {function!r} must return the shape that it gets, "
                f"{tuple(matrices.shape)}, not {found!r}"
            )
        if result is not matrices:
            is_view = result.untyped_storage().data_ptr() == matrices.untyped_storage().data_ptr()
            matrices.copy_(result.clone() if is_view else result)
        del result
    if whole.data_ptr() != tensors.data_ptr():  # as for channels_last
        tensors.copy_(whole.view(tensors.shape))


def _apply_across_ranks(
    call: MatrixCall,
    shards: list[Tensor],
    dim: int,
    length: int,
    sharding: Sharding,
) -> None:
    """Matrix j goes whole to rank `j % ranks`, and back. `shards` begin with their `dim`."""
    mesh, (mesh_dim,) = sharding
    ranks, rank = mesh.size(mesh_dim), mesh.get_local_rank(mesh_dim)
    each, longest = -(-len(shards) // ranks), -(-length // ranks)
    own = len(range(rank, len(shards), ranks))

    def places(parts: Tensor) -> list[Tensor]:
        return [parts[j % ranks, j // ranks, : len(shard)] for j, shard in enumerate(shards)]

    parts = shards[0].new_zeros(ranks, each, longest, *shards[0].shape[1:])
    private.copy_each(places(parts), shards)
    parts = sharding.swap_parts(parts).transpose(0, 1).contiguous()
    _apply(call, parts.flatten(1, 2)[:own, :length].movedim(1, dim + 1))
    parts = parts.transpose(0, 1).contiguous()
    private.copy_each(shards, places(sharding.swap_parts(parts)))
