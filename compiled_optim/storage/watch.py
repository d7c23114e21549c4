"""Tells, at every step, whether tensors and containers are still as they were.

Each question has a Python form, and a native one that gives a digest of the same facts.
"""

import weakref
from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .._torch import private
from . import tracker

_COMPLEX = {torch.complex32, torch.complex64, torch.complex128}
# Without and with addresses. An address implies the device, and with strides a count the shape.
_FACTS: tuple[Any, Any] = (
    (attrgetter("shape"), attrgetter("dtype"), attrgetter("device"), Tensor.stride, type),
    (Tensor.numel, attrgetter("dtype"), Tensor.data_ptr, Tensor.stride, Tensor.is_neg),
)


def form_of(tensor: Tensor) -> tuple[Any, ...]:
    facts = tensor.shape, tensor.dtype, tensor.device, tensor.stride()
    return *facts, tensor.data_ptr(), tensor.is_conj(), tensor.is_neg()


def _forms(tensors: list[Tensor], with_addresses: bool) -> list[Any]:
    found: list[Any] = []
    for fact in _FACTS[with_addresses]:
        found += map(fact, tensors)
    if not _COMPLEX.isdisjoint(found[len(tensors) : 2 * len(tensors)]):
        found += map(Tensor.is_conj, tensors)
    return found


def _contents(containers: Any) -> list[Any]:
    found: list[Any] = []
    is_list = isinstance(containers, list)
    for container in containers if is_list else ([*containers], *containers.values()):
        if isinstance(container, dict):
            found += container
            found += container.values()
        elif isinstance(container, (list, tuple)):
            found += container
        found.append(_contents)
    return found


_IN_PYTHON = SimpleNamespace(forms=_forms, identities=lambda c: [*map(id, _contents(c))])


def reader() -> Any:
    """It has `forms(tensors, with_addresses)` and `identities(containers)`, to compare by `==`."""
    return tracker.library or _IN_PYTHON


class _Confirmed:
    """Python's answer counts, and the digest for which it was yes spares asking again."""

    def __init__(self, question: str, things: list[Any], *options: bool) -> None:
        self._question, self._options = question, options
        self._seen, self._digest = getattr(_IN_PYTHON, question)(things, *options), None

    def hold(self, things: list[Any]) -> bool:
        native, question = tracker.library, self._question
        digest = native and getattr(native, question)(things, *self._options)
        if digest is not None and digest == self._digest:
            return True
        holds = bool(getattr(_IN_PYTHON, question)(things, *self._options) == self._seen)
        self._digest = digest if holds else None
        return holds


class Forms(_Confirmed):
    """The shapes, strides, dtypes and devices of some tensors, and perhaps their addresses."""

    def __init__(self, tensors: list[Tensor], with_addresses: bool) -> None:
        super().__init__("forms", tensors, with_addresses)


class Contents(_Confirmed):
    """The objects that some lists and dicts hold. One that has died may pass for its successor."""

    def __init__(self, containers: list[Any], keeps_alive: bool = True) -> None:
        super().__init__("identities", containers)
        self._objects = _contents(containers) if keeps_alive else None


class StateWatch:
    """The objects in a state's entries, and the memory of those that are our tensors."""

    def __init__(self) -> None:
        self._small: list[Tensor] = []
        self._large: list[Callable[[], Tensor | None]] = []
        self._reader, self._seen = reader(), object()

    def add(self, getters: Iterable[Callable[[], Any]]) -> None:
        for get in getters:
            if isinstance(get, weakref.ref):
                self._large.append(get)
            else:
                self._small.append(private.local_shard(get()))

    def forget(self) -> None:
        self._seen = object()

    def remember(self, state: Mapping[Any, Any]) -> None:
        self._reader = reader() if isinstance(state, dict) else _IN_PYTHON
        self._seen = self._look(state)

    def holds(self, state: Mapping[Any, Any]) -> bool:
        if self._look(state) != self._seen:
            return False
        if self._reader is _IN_PYTHON and tracker.library:
            self.remember(state)
        return True

    def _look(self, state: Mapping[Any, Any]) -> object:
        read = self._reader
        seen = read.identities(state), read.forms(self._small, True)
        if not self._large:
            return seen
        large = [private.local_shard(t) for get in self._large if (t := get()) is not None]
        return seen, read.forms(large, True)
