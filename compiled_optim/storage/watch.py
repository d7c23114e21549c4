"""Tells, at every step, whether tensors and state entries are still as they were."""

from array import array
from collections.abc import Mapping
from itertools import chain
from operator import is_
from typing import Any

from torch import Tensor

from .._torch import private
from . import tracker


def form_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, private.is_plain(tensor)


class Forms:
    """The shapes, strides, dtypes and devices of some tensors, and perhaps their addresses."""

    def __init__(self, tensors: list[Tensor], with_addresses: bool) -> None:
        self._with_addresses = with_addresses
        self._seen = self._describe(tensors)
        # The same in the native loop's terms, once Python has confirmed it.
        self._cells = array("Q", bytes(16 * len(tensors)))
        self._confirmed = False

    def hold(self, tensors: list[Tensor]) -> bool:
        native, was_confirmed, self._confirmed = tracker.library, self._confirmed, False
        is_same = native and native.describe(
            tensors, self._cells.buffer_info()[0], self._with_addresses
        )
        holds = (is_same and was_confirmed) or self._describe(tensors) == self._seen
        self._confirmed = holds and native is not None
        return bool(holds)

    def _describe(self, tensors: list[Tensor]) -> list[Any]:
        addresses = map(Tensor.data_ptr, tensors) if self._with_addresses else ()
        return [*map(form_of, tensors), *addresses]


class Watch:
    """All the objects in a state's entries, and the memory of the `tensors` among them."""

    def __init__(self, state: Mapping[Any, Any], tensors: list[Tensor]) -> None:
        self._objects, self._tensors = objects_in(state), tensors
        self._forms = Forms(tensors, with_addresses=True)

    def holds(self, state: Mapping[Any, Any]) -> bool:
        if not (tracker.library and tracker.library.holds(state, self._objects)):
            found = objects_in(state)
            if len(found) != len(self._objects) or not all(map(is_, found, self._objects)):
                return False
        return self._forms.hold(self._tensors)


def objects_in(state: Mapping[Any, Any]) -> list[Any]:
    found = []
    for param, entry in state.items():
        if isinstance(entry, dict):
            found.append(param)
            found += chain.from_iterable(entry.items())
    return found
