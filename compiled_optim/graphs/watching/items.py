"""What it means for the log when code reads or writes an item, or asks for a length."""

from collections import deque
from types import (
    FunctionType,
)
from typing import Any

from torch import Tensor

from . import arrays, places
from .arrays import is_array
from .attributes import Attributes
from .escapes import Escapes
from .log import AccessLog
from .objects import UNKNOWN, Objects, PendingResult
from .places import ENTRY, ITEM, MISSING, is_a, is_plain


class Items:
    def __init__(
        self, log: AccessLog, objects: Objects, escapes: Escapes, attributes: Attributes
    ) -> None:
        self._log = log
        self._objects = objects
        self._escapes = escapes
        self._attributes = attributes

    def load(self, owner: Any, key: Any) -> Any:
        """Note `owner[key]`, and return its value as far as that is known."""
        if owner is UNKNOWN:
            for candidate in self._escapes.with_key(key):
                self.load_entry(candidate, key)
            return UNKNOWN
        method = self._objects.inherited(type(owner), "__getitem__")
        if type(method) is FunctionType:
            return PendingResult(method.__code__)
        return self.load_plain(owner, key)

    def load_plain(self, owner: Any, key: Any) -> Any:
        """As a built-in container's own `__getitem__`."""
        if is_a(owner, dict) and is_key(key):
            found = self.load_entry(owner, key)
        elif is_a(owner, tuple) and type(key) is int and -len(owner) <= key < len(owner):
            found = tuple.__getitem__(owner, key)
        elif type(owner) in (list, deque) and type(key) is int:
            found = self._load_index(owner, key)
        elif is_array(owner) and arrays.picks_one_number(owner, key):
            self._load_index(owner, key)
            found = UNKNOWN
        else:
            self._escapes.note(owner, is_deep=True)
            self._escapes.note(key, is_deep=True)
            found = UNKNOWN
        return UNKNOWN if found is MISSING else found

    def load_entry(self, owner: dict[Any, Any], key: Any) -> Any:
        if not self._objects.is_old(owner):
            return ENTRY.get(owner, key)
        label = self._objects.name_of_item(owner, key)
        return self._objects.name(self._log.read(ENTRY, owner, key, label), label)

    def store(self, owner: Any, key: Any) -> None:
        if owner is UNKNOWN:
            self.load(owner, key)
        elif type(self._objects.inherited(type(owner), "__setitem__")) is not FunctionType:
            self.store_plain(owner, key)

    def store_plain(self, owner: Any, key: Any) -> None:
        if is_a(owner, dict) and is_key(key):
            if self._objects.is_old(owner):
                self._log.write(ENTRY, owner, key, self._objects.name_of_item(owner, key))
        elif type(owner) in (list, deque) and type(key) is int:
            if self._objects.is_old(owner):
                self._log.write(ITEM, owner, key, self._objects.name_of_item(owner, key))
        else:
            self._escapes.note(owner)

    def measure(self, owner: Any, kind: places.Kind) -> None:
        """Code asks for its length, or for whether it is empty."""
        if places.container_base(owner) and self._objects.is_old(owner):
            self._log.read(kind, owner, None, self._objects.name_of(owner))
        elif is_array(owner) and kind is places.LENGTH:
            self._attributes.load_plain(owner, "shape")
        else:
            self._escapes.note(owner)

    def _load_index(self, owner: Any, key: Any) -> Any:
        if not self._objects.is_old(owner):
            return ITEM.get(owner, key)
        label = self._objects.name_of_item(owner, key)
        return self._objects.name(self._log.read(ITEM, owner, key, label), label)


def is_key(key: Any) -> bool:
    """Whether hashing and comparing it runs no code but Python's and torch's own."""
    if type(key) is tuple:
        return all(map(is_key, key))
    if key is UNKNOWN:
        return False
    return is_plain(key) or is_a(key, Tensor) or type(key).__hash__ is object.__hash__
