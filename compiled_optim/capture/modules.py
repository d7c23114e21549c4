"""Notices the changes to a model that make a graph stale."""

from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from .._torch import private
from ..runtime import Contents, Forms

_is_training, _requires_grad = attrgetter("training"), attrgetter("requires_grad")


class ModuleWatch:
    """A model's modules and tensors. A walk takes milliseconds, so it waits for a change."""

    _params: Contents | None
    _forms: Forms | None
    _weights: list[Tensor]
    _tensors: list[Tensor]
    _has_shards = False

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._walk()

    def describe(self, params: list[Tensor]) -> list[Any]:
        if not self._contents.hold(self._registries):
            self._walk()
        if not (self._params and self._params.hold([params])):
            self._weights = list({id(p): p for p in (*params, *self._model.parameters())}.values())
            self._tensors = [*self._weights, *self._model.buffers()]
            self._has_shards = any(hasattr(t, "device_mesh") for t in self._tensors)
            self._params, self._forms = Contents([params]), None
        local = [*map(private.local_shard, self._tensors)] if self._has_shards else self._tensors
        if not (self._forms and self._forms.hold(local)):
            self._addresses = list(map(Tensor.data_ptr, local))
            self._forms = Forms(local, with_addresses=True)
        return [
            self._ids,
            list(map(_is_training, self._modules)),
            self._addresses,
            list(map(_requires_grad, self._weights)),
        ]

    def _walk(self) -> None:
        self._modules = list(self._model.modules())
        self._ids = list(map(id, self._modules))
        self._registries = [d for module in self._modules for d in private.registries(module)]
        self._params, self._contents = None, Contents(self._registries)
