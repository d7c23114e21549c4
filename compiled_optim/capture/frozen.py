"""What a graph freezes of models and optimizers, and whether that is still so."""

from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._torch import modes, parallel, private
from ..optimizers.base import BaseOptimizer
from ..runtime import Contents, Forms
from .engines import Engines

_is_training, _requires_grad = attrgetter("training"), attrgetter("requires_grad")


def params_of(optimizers: Iterable[Optimizer]) -> list[Tensor]:
    return [p for each in optimizers for group in each.param_groups for p in group["params"]]


def distinct(items: Iterable[Any]) -> list[Any]:
    return list({id(item): item for item in items}.values())


class Frozen:
    """`steps` says how often the graph steps each of this package's optimizers."""

    def __init__(
        self,
        device: torch.device,
        modules: Iterable[nn.Module],
        steps: Mapping[BaseOptimizer, int],
        tensors: Iterable[Tensor] = (),
    ) -> None:
        self._device_type, self.engines = device.type, Engines(steps)
        self._modules = distinct(inner for module in modules for inner in module.modules())
        self._registries = [
            registry
            for module in self._modules
            for registry in (*private.registries(module), *modes.forward_hooks(module))
        ]
        self._contents = Contents(self._registries)
        own = [t for module in self._modules for t in module.parameters(recurse=False)]
        tensors = distinct([*params_of(steps), *own, *tensors])
        # Those that may have a gradient, now or after a change of `requires_grad`.
        self.params = [t for t in tensors if isinstance(t, nn.Parameter) or t.requires_grad]
        self.params = [t for t in self.params if t.is_leaf]
        tensors += [t for module in self._modules for t in module.buffers(recurse=False)]
        self._tensors = [t for t in distinct(tensors) if t.layout == torch.strided]
        self._has_shards = any(hasattr(t, "device_mesh") for t in self._tensors)
        self._forms = Forms(self._local_tensors(), with_addresses=True)
        self._wrappers = parallel.wrappers_of(self.params)
        self._switches = self._read_switches()

    def leave_out_training(self) -> None:
        """For a caller that watches the `training` in each module's own attributes."""
        self._modules = [module for module in self._modules if "training" not in vars(module)]
        self._switches = self._read_switches()

    def applies(self) -> bool:
        """Whether all is set as it was: train() or eval(), autocast, and the like."""
        return self._read_switches() == self._switches

    def is_intact(self) -> bool:
        """Whether the graph's memory is still in use. Changed hyper-parameters are sent to it."""
        return (
            self.engines.are_intact()
            and self._contents.hold(self._registries)
            and self._forms.hold(self._local_tensors())
            and parallel.wrappers_of(self.params) == self._wrappers
        )

    def _local_tensors(self) -> list[Tensor]:
        return [*map(private.local_shard, self._tensors)] if self._has_shards else self._tensors

    def _read_switches(self) -> list[Any]:
        kind = self._device_type
        return [
            [*map(_is_training, self._modules)],
            [*map(_requires_grad, self.params)],
            self.engines.backward_hooks(),
            torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind),
        ]
