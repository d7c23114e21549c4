"""Tells, at every step, whether tensors and containers are still as they were.

Each question has a Python form, and a native one that gives a digest of the same facts.
"""

import weakref
from collections.abc import Callable, Iterable, Mapping
from itertools import chain, compress, repeat
from operator import attrgetter, call, is_not
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch import private
from compiled_optim._torch.guards import Guard, guard_of

from . import tracker

Getter = Callable[[], Any]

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
        found.append(_contents)  # marks the end of a container
    return found


def _identities(containers: Any) -> list[int]:
    return list(map(id, _contents(containers)))


def _referents(getters: list[Getter]) -> list[Tensor]:
    found = list(map(call, getters))
    return list(compress(found, map(is_not, found, repeat(None))))


_IN_PYTHON = SimpleNamespace(forms=_forms, identities=_identities, referents=_referents)


def reader() -> Any:
    """It has `forms(tensors, with_addresses)` and `identities(containers)`, to compare by `==`."""
    return tracker.library or _IN_PYTHON


class _Snapshot:
    """Python compares the facts. Once they were equal, the native digest stands for that."""

    def __init__(self, question: str, things: list[Any], *options: bool) -> None:
        self._question = question
        self._options = options
        self._seen = getattr(_IN_PYTHON, question)(things, *options)
        self._digest = None

    def hold(self, things: list[Any]) -> bool:
        native, question = tracker.library, self._question
        digest = native and getattr(native, question)(things, *self._options)
        if digest is not None and digest == self._digest:
            return True
        holds = bool(getattr(_IN_PYTHON, question)(things, *self._options) == self._seen)
        self._digest = digest if holds else None
        return holds


class Forms(_Snapshot):
    """The shapes, strides, dtypes and devices of some tensors, and perhaps their addresses."""

    def __init__(self, tensors: list[Tensor], with_addresses: bool) -> None:
        super().__init__("forms", tensors, with_addresses)
        self._count, self._with_addresses = len(tensors), with_addresses
        # Without the tracker's library, these stand in for its digest.
        self._guard: Guard | None = None
        self._addresses: list[int] = []

    def hold(self, things: list[Tensor]) -> bool:
        if tracker.library or len(things) != self._count:
            return super().hold(things)
        if self._guard and self._guard(*things) and self._addresses_of(things) == self._addresses:
            return True
        if holds := super().hold(things):
            self._guard, self._addresses = guard_of(things), self._addresses_of(things)
        return holds

    def _addresses_of(self, tensors: list[Tensor]) -> list[int]:
        return list(map(Tensor.data_ptr, tensors)) if self._with_addresses else []


class Contents(_Snapshot):
    """The objects that some lists and dicts hold. One that has died may pass for its successor."""

    def __init__(self, containers: list[Any], keeps_alive: bool = True) -> None:
        super().__init__("identities", containers)
        self._objects = _contents(containers) if keeps_alive else None


class StateWatch:
    """The objects in a state's entries, and the memory of those that are our tensors."""

    def __init__(self) -> None:
        self._small: list[Tensor] = []
        # The large tensors, which are held weakly, and DTensors, whose shards can be replaced.
        self._large: list[Getter] = []
        self._sharded: list[Getter] = []
        self._reader, self._seen = reader(), object()
        # Only where Python reads. The native digests are a part of `_seen`.
        self._forms: Forms | None = None

    def add(self, getters: Iterable[Getter]) -> None:
        for get in getters:
            if private.local_shard(tensor := get()) is not tensor:
                self._sharded.append(get)
            elif isinstance(get, weakref.ref):
                self._large.append(get)
            else:
                self._small.append(tensor)

    def forget(self) -> None:
        self._seen = object()

    def remember(self, state: Mapping[Any, Any]) -> None:
        self.forget()
        self._reader = reader() if isinstance(state, dict) else _IN_PYTHON
        is_native = self._reader is not _IN_PYTHON
        self._forms = None if is_native else Forms(self._small + self._others(), True)
        self._seen = self._look(state)

    def holds(self, state: Mapping[Any, Any]) -> bool:
        if self._look(state) != self._seen:
            return False
        if self._forms is None:
            return True
        holds = self._forms.hold(self._small + self._others())
        if holds and tracker.library:
            self.remember(state)
        return holds

    def _look(self, state: Mapping[Any, Any]) -> object:
        read = self._reader
        if read is _IN_PYTHON:
            return _identities_in(state)
        seen = read.identities(state), read.forms(self._small, True)
        return (seen, read.forms(self._others(), True)) if self._large or self._sharded else seen

    def _others(self) -> list[Tensor]:
        tensors = self._reader.referents(self._large)
        if self._sharded:
            tensors += map(private.local_shard, self._reader.referents(self._sharded))
        return tensors


def _identities_in(state: Mapping[Any, Any]) -> object:
    """As `identities`, with no loop in Python if every entry is a dict."""
    entries = list(state.values())
    if not all(map(isinstance, entries, repeat(dict))):
        return _identities(state)
    objects = chain(state, *entries, *map(dict.values, entries))
    return list(map(len, entries)), list(map(id, objects))
