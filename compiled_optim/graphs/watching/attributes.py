"""What it means for the log when code reads or writes an attribute.

Each method follows Python's own rules of lookup, but runs nobody's code. Where Python will call a
property or `__getattr__`, that call is traced like any other.
"""

import weakref
from types import (
    FunctionType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    WrapperDescriptorType,
)
from typing import Any, NamedTuple

from . import arrays
from .arrays import is_array
from .escapes import Escapes
from .log import AccessLog
from .objects import INERT_TYPES, UNKNOWN, Objects, PendingResult
from .places import (
    CLASS_ENTRY,
    DERIVED,
    ENTRY,
    FIELD,
    MISSING,
    attributes_of,
    bases_of,
    is_a,
    is_plain,
)

_NATIVE_METHODS = (MethodDescriptorType, WrapperDescriptorType)
_TUPLE_FIELD = type(NamedTuple("Example", [("field", int)]).field)  # type: ignore[attr-defined]


class Attributes:
    def __init__(self, log: AccessLog, objects: Objects, escapes: Escapes) -> None:
        self._log = log
        self._objects = objects
        self._escapes = escapes
        # The ids of the tensors whose `grad` the code has looked up or set.
        self.asked_for_grad: set[int] = set()

    def load(self, owner: Any, name: str) -> Any:
        """Note `owner.name`, and return its value as far as that is known."""
        if owner is UNKNOWN:
            for candidate in self._escapes.with_attribute(name):
                self.load(candidate, name)
            return UNKNOWN
        if is_a(owner, super):
            found = self._objects.inherited(owner.__self_class__, name, after=owner.__thisclass__)
            return self._bind(found, owner.__self__, name)
        owner = _behind_proxy(owner)
        hook = self._objects.inherited(type(owner), "__getattribute__")
        if type(hook) is FunctionType:
            return PendingResult(hook.__code__)
        found = self.load_plain(owner, name)
        if found is MISSING:
            found = self._objects.inherited(type(owner), "__getattr__")
            return PendingResult(found.__code__) if type(found) is FunctionType else UNKNOWN
        return found

    def load_plain(self, owner: Any, name: str) -> Any:
        """As `object.__getattribute__`, but MISSING where that raises."""
        if is_plain(owner):
            return UNKNOWN
        is_old = self._objects.is_old(owner)
        label = f"{self._objects.name_of(owner)}.{name}"
        if is_old and is_array(owner) and name in arrays.LAYOUT_ATTRIBUTES:
            self._log.read(DERIVED, owner, arrays.layout_of, label)
            return UNKNOWN
        if is_old:
            self._escapes.note_native_state(owner)
            if name == "grad":
                self.asked_for_grad.add(id(owner))
        found = self._objects.inherited(type(owner), name)
        if found is not MISSING and _defines(found, "__set__"):
            return self._bind(found, owner, name)
        if is_a(owner, type):
            if (own := self._objects.inherited(owner, name)) is not MISSING:
                return self._objects.name(self._bind_to_class(own, owner), label)
        elif (attributes := self._objects.attributes_of(owner, is_old)) is not None:
            # A new object may share an old one's attributes.
            if self._objects.ages.was_seen_as_old(attributes):
                own = self._objects.name(self._log.read(ENTRY, attributes, name, label), label)
            else:
                own = ENTRY.get(attributes, name)
            if own is not MISSING:
                return own
        return found if found is MISSING else self._bind(found, owner, name)

    def store(self, owner: Any, name: str) -> None:
        if owner is UNKNOWN:
            self.load(owner, name)  # the log sees what has changed of all that was read
            return
        owner = _behind_proxy(owner)
        if type(self._objects.inherited(type(owner), "__setattr__")) is not FunctionType:
            self.store_plain(owner, name)

    def store_plain(self, owner: Any, name: str) -> None:
        if not (
            self._objects.is_old(owner)
            or self._objects.ages.was_seen_as_old(attributes_of(owner) or owner)
        ):
            return
        found = self._objects.inherited(type(owner), name)
        label = f"{self._objects.name_of(owner)}.{name}"
        if name == "grad":
            self.asked_for_grad.add(id(owner))
        if is_a(owner, type):
            self._log.write(CLASS_ENTRY, owner, name, label)
            self._objects.forget_inherited()
        elif type(found) is MemberDescriptorType:
            self._log.write(FIELD, owner, found, label)
        elif found is MISSING or not _defines(found, "__set__"):
            attributes = self._objects.attributes_of(owner, is_old=True)
            if attributes is not None:
                self._log.write(ENTRY, attributes, name, label)

    def _bind(self, found: Any, owner: Any, name: str) -> Any:
        """What a class's attribute becomes when it is looked up on an instance."""
        kind = type(found)
        if kind is FunctionType:
            return MethodType(found, owner)
        if kind is property and type(found.fget) is FunctionType:
            self._objects.closures.note(found.fget)
            return PendingResult(found.fget.__code__)
        if name == "__dict__" and not is_a(owner, type):
            attributes = self._objects.attributes_of(owner, self._objects.is_old(owner))
            return UNKNOWN if attributes is None else attributes
        if name == "__class__":
            return type(owner)
        if kind is MemberDescriptorType:
            label = f"{self._objects.name_of(owner)}.{name}"
            if self._objects.is_old(owner) and not is_a(owner, INERT_TYPES):
                value = self._log.read(FIELD, owner, found, label)
            else:
                value = FIELD.get(owner, found)
            return self._objects.name(value, label)
        if kind in _NATIVE_METHODS or kind is _TUPLE_FIELD:
            return found.__get__(owner, type(owner)) if not is_a(owner, type) else UNKNOWN
        return self._bind_to_class(found, type(owner))

    def _bind_to_class(self, found: Any, kind: type) -> Any:
        if type(found) is staticmethod:
            return found.__func__
        if type(found) is classmethod:
            return MethodType(found.__func__, kind)
        if found is MISSING:
            return UNKNOWN
        if type(found) in (FunctionType, *_NATIVE_METHODS) or not _defines(found, "__get__"):
            return found
        getter = self._objects.inherited(type(found), "__get__")
        return PendingResult(getter.__code__) if type(getter) is FunctionType else UNKNOWN


def _defines(descriptor: Any, name: str) -> bool:
    return any(name in vars(base) for base in bases_of(type(descriptor)))


def _behind_proxy(owner: Any) -> Any:
    return owner.__repr__.__self__ if type(owner) in weakref.ProxyTypes else owner
