"""Tells, at every step, whether tensors and state entries are still as they were."""

from array import array
from collections.abc import Mapping
from itertools import chain
from operator import attrgetter, is_
from typing import Any

from torch import Tensor

from . import tracker

_END = object()
_get_form = attrgetter("shape", "dtype", "device")


def form_of(tensor: Tensor) -> tuple[Any, ...]:
    return _get_form(tensor), tensor.stride(), tensor.is_conj(), tensor.is_neg()


class Forms:
    """The shapes, strides, dtypes and devices of some tensors, and perhaps their addresses."""

    def __init__(self, tensors: list[Tensor], with_addresses: bool) -> None:
        self._with_addresses = with_addresses
        self._seen = self._describe(tensors)
        # The same in the native loop's terms, once Python has confirmed it.
        self._cells = array("Q", bytes(32 * len(tensors)))
        self._confirmed = False

    def hold(self, tensors: list[Tensor]) -> bool:
        native, was_confirmed, self._confirmed = tracker.library, self._confirmed, False
        is_same = native and native.recognise(
            tensors, self._cells.buffer_info()[0], self._with_addresses
        )
        holds = (is_same and was_confirmed) or self._describe(tensors) == self._seen
        self._confirmed = holds and native is not None
        return bool(holds)

    def _describe(self, tensors: list[Tensor]) -> list[Any]:
        found: list[Any] = [*map(_get_form, tensors), *map(Tensor.stride, tensors)]
        for fact in (Tensor.data_ptr, Tensor.is_conj, Tensor.is_neg) * self._with_addresses:
            found += map(fact, tensors)
        return found


class Contents:
    """The very objects that some lists and dicts hold."""

    def __init__(self, containers: list[Any]) -> None:
        self._objects = contents_of(containers)
        self._count, self._versions = len(containers), array("Q", bytes(8 * len(containers)))

    def hold(self, containers: list[Any]) -> bool:
        if len(containers) != self._count:
            return False
        native = tracker.library
        if native and native.holds(containers, self._objects, self._versions.buffer_info()[0]):
            return True
        found = contents_of(containers)
        return len(found) == len(self._objects) and all(map(is_, found, self._objects))


def contents_of(containers: list[Any]) -> list[Any]:
    found: list[Any] = []
    for container in containers:
        is_mapping = hasattr(container, "items")
        found += chain.from_iterable(container.items()) if is_mapping else container
        found.append(_END)
    return found


class Watch:
    """All the objects in a state's entries, and the memory of the `tensors` among them."""

    def __init__(self, state: Mapping[Any, Any], tensors: list[Tensor]) -> None:
        self._containers = [state, *(entry for entry in state.values() if isinstance(entry, dict))]
        self._contents = Contents(self._containers)
        self._tensors, self._forms = tensors, Forms(tensors, with_addresses=True)

    def holds(self, state: Mapping[Any, Any]) -> bool:
        return (
            state is self._containers[0]
            and self._contents.hold(self._containers)
            and self._forms.hold(self._tensors)
        )
