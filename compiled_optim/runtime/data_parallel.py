"""Refuses to step in backward under DDP and FSDP, however late they wrap the model."""

import gc
import weakref
from collections.abc import Sequence

from torch import Tensor, nn

from .._torch import parallel
from ..storage.sharding import is_distributed


class WrappedError(ValueError, RuntimeError):
    """A bad argument when the hooks are attached, and a failed backward pass after that."""

    def __init__(self, wrapper: str) -> None:
        super().__init__(
            f"cannot step in backward under {wrapper}: DDP and FSDP average gradients after the "
            "hooks have run; remove the hooks, and call step() after backward"
        )


class WrapperGuard:
    def __init__(self, params: Sequence[Tensor]) -> None:
        # The modules that hold the parameters, and under which names. FSDP puts others there.
        self._owners: list[tuple[weakref.ref[nn.Module], str]] | None = None
        parallel.watch_wrappers()
        self.check(params)
        _guards.add(self)

    def check(self, params: Sequence[Tensor]) -> None:
        if not parallel.is_initialized():
            return
        if parallel.wrappers_of(params):
            gc.collect()  # a wrapper that has been dropped may only be waiting for this
            for wrapper in parallel.wrappers_of(params):
                raise WrappedError(type(wrapper).__name__)
        if self._owners is None:
            ours = set(map(id, params))
            self._owners = [
                (weakref.ref(module), name)
                for module in parallel.all_modules()
                for name, param in parallel.own_parameters(module).items()
                if id(param) in ours
            ]
        for reference, name in self._owners:
            if (module := reference()) is not None and _is_sharded(module, name):
                raise WrappedError(
                    f"FSDP or DTensors, which have replaced {type(module).__name__}.{name}"
                )

    def close(self) -> None:
        _guards.discard(self)


def _is_sharded(module: nn.Module, name: str) -> bool:
    # Between forward and backward FSDP2 shows plain tensors, but it has also changed the class.
    is_fsdp = any(cls.__name__ == "FSDPModule" for cls in type(module).__bases__)
    return is_fsdp or is_distributed(parallel.own_parameters(module).get(name))


def _refuse_flattening(wrapped: nn.Module) -> None:
    """After FSDP1 no gradient reaches the hooks, so no backward pass could say this."""
    inside = set(map(id, wrapped.modules()))

    def clashes() -> bool:
        return any(id(owner()) in inside for guard in _guards for owner, _ in guard._owners or ())

    if clashes():
        gc.collect()
    if clashes():
        raise WrappedError("FullyShardedDataParallel")


_guards: weakref.WeakSet[WrapperGuard] = weakref.WeakSet()
parallel.on_flattening.append(_refuse_flattening)
