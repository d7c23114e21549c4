"""Notices the changes to a model that make a graph stale."""

from itertools import chain
from operator import attrgetter, is_
from typing import Any

from torch import Tensor, nn

from .._torch import private

_is_training, _requires_grad = attrgetter("training"), attrgetter("requires_grad")


class ModuleWatch:
    """A model's modules and tensors. A walk takes milliseconds, so it waits for a change."""

    _params: list[Tensor]
    _weights: list[Tensor]
    _tensors: list[Tensor]
    _has_shards = False

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._walk()

    def describe(self, params: list[Tensor]) -> list[Any]:
        found = self._contents()
        if len(found) != len(self._seen) or not all(map(is_, found, self._seen)):
            self._walk()
        if len(params) != len(self._params) or not all(map(is_, params, self._params)):
            self._params = params
            self._weights = list({id(p): p for p in (*params, *self._model.parameters())}.values())
            self._tensors = [*self._weights, *self._model.buffers()]
            self._has_shards = any(hasattr(t, "device_mesh") for t in self._tensors)
        local = map(private.local_shard, self._tensors) if self._has_shards else self._tensors
        return [
            self._ids,
            list(map(_is_training, self._modules)),
            list(map(Tensor.data_ptr, local)),
            list(map(_requires_grad, self._weights)),
        ]

    def _walk(self) -> None:
        self._modules = list(self._model.modules())
        self._ids = list(map(id, self._modules))
        self._registries = [d for module in self._modules for d in private.registries(module)]
        self._seen = self._contents()
        self._params, self._weights, self._tensors = [], [], []

    def _contents(self) -> list[Any]:
        return list(chain.from_iterable(map(dict.values, filter(None, self._registries))))
