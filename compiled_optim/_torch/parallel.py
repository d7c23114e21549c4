"""What torch does not offer of several ranks: finding DDP and FSDP, and gathering on hosts."""

import gc
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

# Every DDP and FSDP1 wrapper, and once they have been asked for, the ids of its parameters.
_wrappers: weakref.WeakKeyDictionary[nn.Module, set[int] | None] = weakref.WeakKeyDictionary()
_is_watching = False
_host_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
# Each is called with a new FSDP1 wrapper, which has flattened its module's parameters.
on_flattening: list[Callable[[nn.Module], None]] = []


def is_initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


def all_modules() -> Iterator[nn.Module]:
    """Every module of this process. The search takes tens of milliseconds."""
    for found in gc.get_objects():
        # Not isinstance, which would wake lazy proxies. One may also be half constructed.
        if issubclass(type(found), nn.Module) and "_modules" in vars(found):
            yield found


def watch_wrappers() -> None:
    """A parameter does not know what wraps it: search once, then note each new wrapper."""
    global _is_watching
    if not _is_watching:
        _is_watching = True
        register_module_module_registration_hook(_note_child)
        if is_initialized():
            _wrappers.update((module, None) for module in all_modules() if _is_wrapper(module))


def all_wrappers() -> list[nn.Module]:
    watch_wrappers()
    return list(_wrappers)


def wrappers_of(params: Iterable[Tensor]) -> list[Any]:
    """The DDP and FSDP1 wrappers that hold any of these. FSDP2 shows in its DTensors instead."""
    if not is_initialized():
        return []
    watch_wrappers()
    found = []
    wanted = set(map(id, params))
    for wrapper, held in list(_wrappers.items()):
        if not held:
            held = _wrappers[wrapper] = set(map(id, wrapper.parameters()))
        if not wanted.isdisjoint(held):
            found.append(wrapper)
    return found


def _is_wrapper(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return isinstance(
        module, (DistributedDataParallel, getattr(fsdp, "FullyShardedDataParallel", ()))
    )


def _note_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is not None and _is_wrapper(parent):
        if not isinstance(parent, DistributedDataParallel):
            for listener in on_flattening:
                listener(parent)
        _wrappers[parent] = None


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def groups_of(wrapper: Any) -> list[Any]:
    """The process groups that a wrapper uses; hybrid sharding has two."""
    groups = [vars(wrapper).get(name) for name in ("process_group", "_inter_node_pg")]
    return [group for group in groups if group]


def stop_sampling_times(ddp: DistributedDataParallel) -> None:
    """DDP times its first ten passes, and then every hundredth, by waiting for the device."""
    ddp._set_ddp_runtime_logging_sample_rate(2**31 - 1)


def overrides_stale_streams() -> bool:
    """Whether the user has told autograd to move old nodes onto the stream that is captured."""
    return bool(getattr(torch._C, "_override_stale_capture_stream", bool)())


def gather_on_hosts(numbers: list[int], group: Any) -> list[list[int]]:
    """Every rank's numbers, over gloo: the group's own backend might wait for the device."""
    if group not in _host_groups:
        store = dist.distributed_c10d._get_process_group_store(group)
        store = dist.PrefixStore("compiled_optim/hosts", store)
        timeout = dist.default_pg_timeout
        _host_groups[group] = dist.ProcessGroupGloo(store, group.rank(), group.size(), timeout)
    table = torch.zeros(group.size(), len(numbers), dtype=torch.int64, device="cpu")
    table[group.rank()] = torch.tensor(numbers, device="cpu")
    _host_groups[group].allreduce([table]).wait()
    return table.tolist()
