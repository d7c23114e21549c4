"""Which ranks hold which elements of a DTensor."""

from collections.abc import Sequence
from typing import Any

import torch


def shard_number(tensor: Any) -> int:
    """The place of this rank's shard among the different ones. A plain tensor has only one."""
    number = 0
    for dim, placement in enumerate(getattr(tensor, "placements", ())):
        if not placement.is_replicate():
            number = number * tensor.device_mesh.size(dim) + tensor.device_mesh.get_local_rank(dim)
    return number


def boxes_of(
    shape: Sequence[int], placements: Sequence[Any], sizes: Sequence[int]
) -> list[tuple[slice, ...]] | None:
    """The block that each rank holds, in the order of the mesh; None if a shard is no block."""
    held = [[torch.arange(length, device="cpu") for length in shape]]
    for placement, size in zip(placements, sizes, strict=True):
        dim = placement.dim
        parents = held
        held = []
        for indices in parents:
            along = indices[dim].view(*[1] * dim, len(indices[dim]))
            chunks, _ = placement._split_tensor(along, size, with_padding=False)
            held += [[*indices[:dim], chunk.flatten(), *indices[dim + 1 :]] for chunk in chunks]
    boxes = [tuple(_as_slice(side.tolist()) for side in indices) for indices in held]
    return None if any(None in box for box in boxes) else boxes  # type: ignore[return-value]


def _as_slice(indices: list[int]) -> slice | None:
    start = indices[0] if indices else 0
    stop = start + len(indices)
    return slice(start, stop) if indices == list(range(start, stop)) else None
