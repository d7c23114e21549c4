"""Which ranks hold which elements: the replicas of DDP, and the shards of a DTensor."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from . import parallel

# The communication hooks in these modules leave all ranks with the same gradients.
_AVERAGING_HOOKS = ("default_hooks", "powerSGD_hook", "quantization_hooks")
_places: weakref.WeakKeyDictionary[Any, dict[int, int]] = weakref.WeakKeyDictionary()


class Replicas(NamedTuple):
    group: Any
    store: Any
    # Whether the last gradients were averaged, and no rank may have run out of data.
    are_in_step: bool
    # By its id, each parameter's place in its wrapper, which is the same on all ranks.
    places: Sequence[dict[int, int]]

    def place_of(self, param: Tensor) -> int | None:
        return next((own[id(param)] for own in self.places if id(param) in own), None)


def replicas_of(params: Sequence[Tensor]) -> Replicas | None:
    """The ranks over which DDP averages these parameters' gradients, if there are several."""
    ddps = [w for w in parallel.wrappers_of(params) if isinstance(w, DistributedDataParallel)]
    groups = {ddp.process_group for ddp in ddps}
    if len(groups) != 1 or (group := groups.pop()).size() < 2:
        return None
    for ddp in ddps:
        if ddp not in _places:
            reduced = getattr(ddp, "_module_parameters", ())
            _places[ddp] = {id(param): place for place, param in enumerate(reduced)}
    store = dist.distributed_c10d._get_process_group_store(group)
    return Replicas(group, store, all(map(_is_in_step, ddps)), [_places[ddp] for ddp in ddps])


def _is_in_step(ddp: Any) -> bool:
    hooks = (getattr(hook, "__module__", "") for hook, _ in getattr(ddp, "_comm_hooks", ()))
    return (
        getattr(ddp, "_lazy_init_ran", False)
        and ddp.require_forward_param_sync
        and not getattr(getattr(ddp, "_join_config", None), "enable", True)
        and all(module.endswith(_AVERAGING_HOOKS) for module in hooks)
    )


def boxes_of(
    shape: Sequence[int], placements: Sequence[Any], sizes: Sequence[int]
) -> list[tuple[slice, ...]] | None:
    """The block that each rank holds, in the order of the mesh; None if a shard is no block."""
    held = [[torch.arange(length, device="cpu") for length in shape]]
    for placement, size in zip(placements, sizes, strict=True):
        dim, parents, held = placement.dim, held, []
        for indices in parents:
            along = indices[dim].view(*[1] * dim, len(indices[dim]))
            chunks, _ = placement._split_tensor(along, size, with_padding=False)
            held += [[*indices[:dim], chunk.flatten(), *indices[dim + 1 :]] for chunk in chunks]
    boxes = [tuple(_as_slice(side.tolist()) for side in indices) for indices in held]
    return None if any(None in box for box in boxes) else boxes  # type: ignore[return-value]


def _as_slice(indices: list[int]) -> slice | None:
    start = indices[0] if indices else 0
    stop = start + len(indices)
    return slice(start, stop) if indices == [*range(start, stop)] else None
