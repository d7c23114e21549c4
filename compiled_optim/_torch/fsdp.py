"""The insides of `FullyShardedDataParallel` (FSDP1), `fully_shard` (FSDP2) and torch's ZeRO."""

import sys
import traceback
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from . import parallel

# Each is called with the module that `fully_shard` is given, while that has its old parameters.
_on_sharding: list[Callable[[nn.Module], None]] = []


def may_be_in_use() -> bool:
    return "torch.distributed.fsdp" in sys.modules and parallel.is_initialized()


def is_building_for_zero() -> bool:
    """Whether a `ZeroRedundancyOptimizer` over several ranks is constructing its local optimizer.

    It hands that nothing but its share of the parameters, so only the stack can tell.
    """
    if (module := sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")) is None:
        return False
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_globals is vars(module))
    return any(getattr(frame.f_locals.get("self"), "world_size", 1) > 1 for frame in frames)


def is_flattened(param: Tensor) -> bool:
    return getattr(param, "_fsdp_flattened", False)


def flatteners(params: Sequence[Tensor]) -> dict[int, Any]:
    """The FSDP1 wrapper of each parameter, by its id, that is a shard or several tensors in one."""
    if not (may_be_in_use() and any(map(is_flattened, params))):
        return {}
    found = {}
    for wrapper in parallel.all_wrappers():
        if handle := getattr(wrapper, "_handle", None):
            found[id(handle.flat_param)] = wrapper
            if handle.uses_sharded_strategy:
                for shard in handle.flat_param._params or ():
                    found[id(shard)] = wrapper
    return {id(param): found[id(param)] for param in params if id(param) in found}


def shard_group(wrapper: Any) -> Any:
    """The process group over which an FSDP1 wrapper splits its tensors, if it does."""
    return wrapper.process_group if wrapper._handle.uses_sharded_strategy else None


def flattened_shapes(wrapper: Any) -> Sequence[torch.Size]:
    return wrapper._handle.flat_param._shapes if wrapper._handle else ()


def whole_shapes(params: Sequence[Tensor]) -> dict[int, torch.Size | None]:
    """By id, the shapes that FSDP1 has taken from parameters. None for several tensors in one."""
    found: dict[int, torch.Size | None] = {}
    for wrapper in dict.fromkeys(flatteners(params).values()):
        flat = wrapper._handle.flat_param
        found[id(flat)] = None
        found.update(zip(map(id, flat._params or ()), flat._shapes, strict=False))
    return {id(param): found[id(param)] for param in params if id(param) in found}


def norms(tensors: Sequence[Tensor], order: float, dtype: torch.dtype) -> Sequence[Tensor]:
    return torch._foreach_norm(list(tensors), order, dtype=dtype)


def drop_gathered(params: Sequence[Tensor]) -> None:
    """Make the next forward pass gather these shards again. FSDP keeps a root's copy after one."""
    if not may_be_in_use():
        return
    for wrapper in dict.fromkeys(flatteners(params).values()):
        handle = wrapper._handle
        if hasattr(handle.flat_param, "_full_param_padded") and not handle.needs_unshard():
            handle.reshard(True)
            handle.post_reshard()
            handle._prefetched = False
    ours = set(map(id, params))
    for module, reference in list(_fully_sharded().items()):
        if not ours.isdisjoint(id(each.sharded_param) for each in _params_of(reference())):
            module.reshard()


def _params_of(state: Any) -> Iterable[Any]:
    groups = getattr(state, "_fsdp_param_groups", None)
    if not groups:  # older releases of torch have one group to a module
        groups = [getattr(state, "_fsdp_param_group", None)]
    return (param for group in groups if group for param in group.fsdp_params)


def _fully_sharded() -> Any:
    from torch.distributed._composable_state import _module_state_mapping

    return _module_state_mapping


class _Announcing(weakref.WeakKeyDictionary[nn.Module, Any]):
    def __setitem__(self, module: nn.Module, state: Any) -> None:
        for listener in _on_sharding:
            listener(module)
        super().__setitem__(module, state)


def before_sharding(listener: Callable[[nn.Module], None]) -> None:
    """`fully_shard` runs none of a module's hooks, so its registry has to announce it."""
    if listener not in _on_sharding:
        _on_sharding.append(listener)
        _fully_sharded().__class__ = _Announcing
