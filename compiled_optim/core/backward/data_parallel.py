"""Refuses to step in backward under DDP and FSDP, however late they wrap the model."""

import functools
import gc
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from compiled_optim._torch import fsdp, parallel
from compiled_optim.engine.storage.sharding import is_distributed

# The hooks of every optimizer that steps in backward.
all_hooks: weakref.WeakSet[Any] = weakref.WeakSet()


class WrappedError(ValueError, RuntimeError):
    """A bad argument when the hooks are attached, and a failed backward pass after that."""

    def __init__(self, wrapper: str) -> None:
        super().__init__(
            f"cannot step in backward under {wrapper}: DDP and FSDP average gradients after the "
            "hooks have run; remove the hooks, and call step() after backward"
        )


def refuse_wrapped(params: Sequence[Tensor]) -> None:
    _watch()
    if parallel.wrappers_of(params):
        gc.collect()  # a wrapper that has been dropped may only be waiting for this
        for wrapper in parallel.wrappers_of(params):
            raise WrappedError(type(wrapper).__name__)


@functools.cache
def _watch() -> None:
    """Once parameters have been replaced no gradient reaches the hooks, so no pass could refuse."""
    parallel.watch_wrappers()
    parallel.on_flattening.append(_refuse_flattening)
    fsdp.before_sharding(_refuse_sharding)
    register_module_parameter_registration_hook(_refuse_distributing)


def _refuse(wrapper: str, is_affected: Callable[[Tensor], bool]) -> None:
    def clashes() -> bool:
        return any(is_affected(param) for hooks in all_hooks for param in hooks.params())

    if clashes():
        gc.collect()  # their optimizer may only be waiting for this
    if clashes():
        raise WrappedError(wrapper)


def _refuse_sharding(module: nn.Module) -> None:
    inside = set(map(id, module.parameters()))
    _refuse("FSDP's fully_shard", lambda param: id(param) in inside)


def _refuse_distributing(module: nn.Module, name: str, new: Tensor | None) -> None:
    if is_distributed(new):
        _refuse("DTensors", lambda param: param is parallel.own_parameters(module).get(name))


def _refuse_flattening(wrapper: nn.Module) -> None:
    """FSDP1 has marked its parameters by now, or else taken them out of their modules."""
    modules = parallel.all_modules() if all_hooks else ()
    held = {id(p) for module in modules for p in parallel.own_parameters(module).values()}
    shapes = set(fsdp.flattened_shapes(wrapper))
    _refuse(
        "FullyShardedDataParallel",
        lambda param: fsdp.is_flattened(param) or (id(param) not in held and param.shape in shapes),
    )
