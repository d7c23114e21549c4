"""What it means for the log when a value escapes to native code, which cannot be traced.

That code may read all that the value holds, and may later return any object that it has found.
"""

import random
from collections import defaultdict
from collections.abc import Sequence
from io import IOBase
from types import (
    BuiltinFunctionType,
    FunctionType,
    MethodType,
)
from typing import Any

import torch
from torch import Tensor

from . import arrays, places
from .arrays import is_array
from .log import AccessLog
from .objects import INERT_TYPES, UNKNOWN, Objects
from .places import DERIVED, MISSING, attributes_of, bases_of, is_a, is_plain

# A longer container is not compared at every call.
_MOST_ITEMS = 100_000


class Escapes:
    def __init__(self, log: AccessLog, objects: Objects) -> None:
        self._log = log
        self._objects = objects
        # The old objects that have escaped, by their attributes and by their keys.
        self._by_attribute: defaultdict[str, list[Any]] = defaultdict(list)
        self._by_key: defaultdict[Any, list[Any]] = defaultdict(list)
        self._escaped_ids: set[int] = set()
        # The id of each container that has been searched, and whether at every depth.
        self._searched: set[tuple[int, bool]] = set()

    def note(self, value: Any, is_deep: bool = False) -> None:
        """Native code gets it, and may read all that it holds: if `is_deep`, at any depth."""
        if value is UNKNOWN or is_plain(value):
            return
        if type(value) is MethodType:
            self._objects.name(value.__func__, "")
        if is_a(value, (MethodType, BuiltinFunctionType)):
            value = value.__self__
            if not (places.container_base(value) or _is_random(value)):
                return
        if is_a(value, INERT_TYPES) or is_a(value, Tensor):
            self._objects.name(value, self._objects.name_of(value))
        elif is_a(value, tuple):
            self._note_items(value, enumerate(tuple.__iter__(value)), is_deep)
        elif places.container_base(value):
            self._note_container(value, is_deep)
        elif self._objects.is_old(value):
            self.note_native_state(value)
            self._remember(value)

    def note_attributes(self, owner: Any) -> None:
        """Native code looks up an attribute whose name is not known."""
        if owner is UNKNOWN or is_plain(owner) or not self._objects.is_old(owner):
            return
        for base in bases_of(owner if is_a(owner, type) else type(owner)):
            if not places.is_immutable_type(base):
                for name in list(vars(base)):
                    self._objects.inherited(base, name)
        if (attributes := self._objects.attributes_of(owner, is_old=True)) is not None:
            self.note(attributes)
        if places.slots_of(type(owner)):
            self._log.read_contents(owner, self._objects.name_of(owner))

    def note_native_state(self, value: Any) -> None:
        """Note the use of an old object that may keep its state where no place reaches it."""
        name = self._objects.name_of(value)
        if is_array(value):
            self._log.read(DERIVED, value, arrays.reader_of_elements(value), name)
        elif _is_random(value):
            self._log.add_fallback_reason(f"it draws from `{name}`, a generator of Python or NumPy")
        elif is_a(value, torch.jit.ScriptModule if hasattr(torch.jit, "ScriptModule") else ()):
            self._log.read(DERIVED, value, _is_training, f"{name}.training")
        elif not is_a(value, IOBase):
            advance = self._objects.inherited(type(value), "__next__")
            if advance is not MISSING and type(advance) is not FunctionType:
                self._log.add_fallback_reason(f"the function itself changes `{name}`, an iterator")

    def with_attribute(self, name: str) -> Sequence[Any]:
        """The escaped objects that have this attribute. An UNKNOWN value may be any of them."""
        return self._by_attribute.get(name, ())

    def with_key(self, key: Any) -> Sequence[Any]:
        """The escaped dicts that have this key."""
        return self._by_key.get(key, ()) if is_plain(key) else ()

    def let_go(self) -> None:
        self._by_attribute.clear()
        self._by_key.clear()

    def _note_container(self, container: Any, is_deep: bool) -> None:
        if not self._objects.is_old(container):
            if is_deep and (id(container), True) not in self._searched:
                # It may change, so it is only kept from being searched within itself.
                self._searched.add((id(container), True))
                self._note_items(container, places.keyed_items(places.contents(container)), True)
                self._searched.remove((id(container), True))
            return
        if (id(container), is_deep) in self._searched:
            return
        self._searched.add((id(container), is_deep))
        name = self._objects.name_of(container)
        if places.LENGTH.get(container, None) > _MOST_ITEMS:
            reason = f"it may read all of `{name}`, which is too long to compare"
            self._log.add_fallback_reason(reason)
            return
        self._log.read_contents(container, name)
        self._note_items(container, places.keyed_items(places.contents(container)), is_deep)

    def _note_items(self, container: Any, pairs: Any, is_deep: bool) -> None:
        for key, item in pairs:
            if item is UNKNOWN or is_plain(item):
                continue
            self._objects.name(item, self._objects.name_of_item(container, key))
            if is_deep or is_a(item, MethodType):
                self.note(item, is_deep)
            if not is_a(item, (Tensor, tuple, *INERT_TYPES)):
                self._remember(item)

    def _remember(self, item: Any) -> None:
        if id(item) in self._escaped_ids or not self._objects.is_old(item):
            return
        self._escaped_ids.add(id(item))
        if is_a(item, dict):
            for key in [key for key in dict.keys(item) if is_plain(key)]:
                self._by_key[key].append(item)
        for name in list(attributes_of(item) or ()):
            self._by_attribute[name].append(item)


def _is_random(value: Any) -> bool:
    names = ("RandomState", "Generator", "BitGenerator")
    return is_a(value, random.Random) or any(
        places.is_numpys(base, name) for base in bases_of(type(value)) for name in names
    )


def _is_training(module: Any) -> bool:
    return bool(module.training)
