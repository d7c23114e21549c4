"""What it means for the log when code looks into an object.

Each method follows Python's own rules of lookup, but runs nobody's code. Where Python will call a
property or `__getattr__`, that call is traced like any other.
"""

import gc
import random
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Collection
from io import IOBase
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import places
from .ages import Ages
from .closures import Closures
from .log import Log
from .places import CLASS_ENTRY, DERIVED, ENTRY, FIELD, ITEM, MISSING, bases_of, is_a, is_plain

# Stands for a value that native code has computed.
UNKNOWN: Any = object()
# A larger array or container is not compared at every call.
MOST_ARRAY_BYTES, MOST_ITEMS = 2**16, 100_000

_IMMUTABLE_TYPE = 1 << 8
_NATIVE_METHODS = (MethodDescriptorType, WrapperDescriptorType)
_INERT = (FunctionType, BuiltinFunctionType, MethodType, CodeType, type, ModuleType, IOBase)
_ARRAY_FORM = ("shape", "ndim", "size", "dtype", "nbytes")
_TUPLE_FIELD = type(NamedTuple("Example", [("field", int)]).field)  # type: ignore[attr-defined]
_flags_of = vars(type)["__flags__"].__get__


class Awaited(NamedTuple):
    """A value that the next call of this code will return."""

    code: CodeType


class Objects:
    """`on_tensor` is told of each tensor that code looks at, and says whether it is an old one."""

    def __init__(self, on_tensor: Callable[[Tensor], bool]) -> None:
        self.log, self.ages, self.closures = Log(), Ages(), Closures()
        self._on_tensor = on_tensor
        self._names: dict[int, str] = {}
        # The ids of those that pass for old only because the collector does not list them.
        self.doubtful: set[int] = set()
        # The old objects and dicts that native code may hand out, by their attributes and keys.
        self._loose: defaultdict[Any, list[Any]] = defaultdict(list)
        self._loose_ids: set[int] = set()
        self._searched: set[tuple[int, bool]] = set()
        # The ids of the tensors whose `grad` the code has looked up or set.
        self.asked_for_grad: set[int] = set()
        self._inherited: dict[tuple[int, str], Any] = {}

    def name(self, value: Any, name: str, is_local: bool = False) -> Any:
        """Messages call an object by the first name that led to it."""
        if type(value) is FunctionType:
            self.closures.note(value)
        elif value is not UNKNOWN and not (is_local and is_a(value, Tensor)):
            self._names.setdefault(id(value), name)
        return value

    def name_of(self, value: Any) -> str:
        return self._names.get(id(value)) or type(value).__name__

    def is_old(self, value: Any) -> bool:
        if self.ages.was_seen_as_old(value):
            return True
        if is_a(value, Tensor):
            return self._on_tensor(value)
        if value is UNKNOWN or self.ages.is_new(value):
            return False
        if type(value) is dict or is_array(value):
            self.doubtful.add(id(value))
        return True

    def variable(self, scope: dict[str, Any], name: str) -> Any:
        return self.name(self.log.read(ENTRY, scope, name, name), name)

    def attribute(self, owner: Any, name: str) -> Any:
        if owner is UNKNOWN:
            for candidate in self._loose.get(name, ()):
                self.attribute(candidate, name)
            return UNKNOWN
        if is_a(owner, super):
            found = self.inherited(owner.__self_class__, name, after=owner.__thisclass__)
            return self._bind(found, owner.__self__, name)
        owner = _behind_proxy(owner)
        hook = self.inherited(type(owner), "__getattribute__")
        if type(hook) is FunctionType:
            return Awaited(hook.__code__)
        found = self.plain_attribute(owner, name)
        if found is MISSING:
            found = self.inherited(type(owner), "__getattr__")
            return Awaited(found.__code__) if type(found) is FunctionType else UNKNOWN
        return found

    def plain_attribute(self, owner: Any, name: str) -> Any:
        """As `object.__getattribute__`, but MISSING where that raises."""
        if is_plain(owner):
            return UNKNOWN
        is_old, label = self.is_old(owner), f"{self.name_of(owner)}.{name}"
        if is_old and is_array(owner) and name in _ARRAY_FORM:
            self.log.read(DERIVED, owner, _form_of_array, label)
            return UNKNOWN
        if is_old:
            self._use_native_state(owner)
            self.asked_for_grad.update([id(owner)] * (name == "grad"))
        found = self.inherited(type(owner), name)
        if found is not MISSING and self._defines(found, "__set__"):
            return self._bind(found, owner, name)
        if is_a(owner, type):
            if (own := self.inherited(owner, name)) is not MISSING:
                return self.name(self._bind_to_class(own, owner), label)
        elif (attributes := self.attributes_of(owner, is_old)) is not None:
            # A new object may share an old one's attributes.
            if self.ages.was_seen_as_old(attributes):
                own = self.name(self.log.read(ENTRY, attributes, name, label), label)
            else:
                own = ENTRY.get(attributes, name)
            if own is not MISSING:
                return own
        return found if found is MISSING else self._bind(found, owner, name)

    def store_attribute(self, owner: Any, name: str) -> None:
        if owner is UNKNOWN:
            self.attribute(owner, name)  # the log sees what has changed of all that was read
        elif type(self.inherited(type(owner := _behind_proxy(owner)), "__setattr__")) is not (
            FunctionType
        ):
            self.store_plain_attribute(owner, name)

    def store_plain_attribute(self, owner: Any, name: str) -> None:
        if not (self.is_old(owner) or self.ages.was_seen_as_old(attributes_of(owner) or owner)):
            return
        found, label = self.inherited(type(owner), name), f"{self.name_of(owner)}.{name}"
        self.asked_for_grad.update([id(owner)] * (name == "grad"))
        if is_a(owner, type):
            self.log.write(CLASS_ENTRY, owner, name, label)
            self._inherited.clear()
        elif type(found) is MemberDescriptorType:
            self.log.write(FIELD, owner, found, label)
        elif found is MISSING or not self._defines(found, "__set__"):
            attributes = self.attributes_of(owner, is_old=True)
            if attributes is not None:
                self.log.write(ENTRY, attributes, name, label)

    def item(self, owner: Any, key: Any) -> Any:
        if owner is UNKNOWN:
            for candidate in self._loose.get((key,), ()) if is_plain(key) else ():
                self.entry(candidate, key)
            return UNKNOWN
        method = self.inherited(type(owner), "__getitem__")
        if type(method) is FunctionType:
            return Awaited(method.__code__)
        return self.plain_item(owner, key)

    def plain_item(self, owner: Any, key: Any) -> Any:
        if is_a(owner, dict) and is_key(key):
            found = self.entry(owner, key)
        elif is_a(owner, tuple) and type(key) is int and -len(owner) <= key < len(owner):
            found = tuple.__getitem__(owner, key)
        elif type(owner) in (list, deque) and type(key) is int:
            found = self._indexed(owner, key)
        elif is_array(owner) and _is_position(owner, key):
            self._indexed(owner, key)
            found = UNKNOWN
        else:
            self.hand_over(owner, is_deep=True)
            self.hand_over(key, is_deep=True)
            found = UNKNOWN
        return UNKNOWN if found is MISSING else found

    def entry(self, owner: dict[Any, Any], key: Any) -> Any:
        if not self.is_old(owner):
            return ENTRY.get(owner, key)
        label = self._label(owner, key)
        return self.name(self.log.read(ENTRY, owner, key, label), label)

    def store_item(self, owner: Any, key: Any) -> None:
        if owner is UNKNOWN:
            self.item(owner, key)
        elif type(self.inherited(type(owner), "__setitem__")) is not FunctionType:
            self.store_plain_item(owner, key)

    def store_plain_item(self, owner: Any, key: Any) -> None:
        if is_a(owner, dict) and is_key(key):
            if self.is_old(owner):
                self.log.write(ENTRY, owner, key, self._label(owner, key))
        elif type(owner) in (list, deque) and type(key) is int:
            if self.is_old(owner):
                self.log.write(ITEM, owner, key, self._label(owner, key))
        else:
            self.hand_over(owner)

    def measure(self, owner: Any, kind: places.Kind) -> None:
        """Code asks for its length, or for whether it is empty."""
        if places.container_base(owner) and self.is_old(owner):
            self.log.read(kind, owner, None, self.name_of(owner))
        elif is_array(owner) and kind is places.LENGTH:
            self.plain_attribute(owner, "shape")
        else:
            self.hand_over(owner)

    def hand_over(self, value: Any, is_deep: bool = False) -> None:
        """Native code gets it, and may read all that it holds: if `is_deep`, at every depth."""
        if value is UNKNOWN or is_plain(value):
            return
        if type(value) is MethodType:
            self.name(value.__func__, "")
        if is_a(value, (MethodType, BuiltinFunctionType)):
            value = value.__self__
            if not (places.container_base(value) or _is_random(value)):
                return
        if is_a(value, _INERT) or is_a(value, Tensor):
            self.name(value, self.name_of(value))
        elif is_a(value, tuple):
            self._hand_over_items(value, enumerate(tuple.__iter__(value)), is_deep)
        elif places.container_base(value):
            self._hand_over_container(value, is_deep)
        elif self.is_old(value):
            self._use_native_state(value)
            self._note_loose(value)

    def hand_over_attributes(self, owner: Any) -> None:
        """Native code looks up an attribute whose name is not known."""
        if owner is UNKNOWN or is_plain(owner) or not self.is_old(owner):
            return
        for base in bases_of(owner if is_a(owner, type) else type(owner)):
            for name in [*vars(base)] if not _flags_of(base) & _IMMUTABLE_TYPE else ():
                self.inherited(base, name)
        if (attributes := self.attributes_of(owner, is_old=True)) is not None:
            self.hand_over(attributes)
        if places.slots_of(type(owner)):
            self.log.read_contents(owner, self.name_of(owner))

    def attributes_of(self, owner: Any, is_old: bool) -> dict[str, Any] | None:
        attributes = attributes_of(owner)
        if is_old and attributes is not None and not self.ages.was_seen_as_old(attributes):
            self.ages.mark_old(attributes)
            self._names[id(attributes)] = f"vars({self.name_of(owner)})"
            if is_a(owner, Tensor):  # it may be a new view of old memory
                self.doubtful.add(id(attributes))
            elif not _flags_of(type(owner)) & _IMMUTABLE_TYPE:
                self.log.read(places.TYPE, owner, None, f"type({self.name_of(owner)})")
        return attributes

    def inherited(self, kind: type, name: str, after: type | None = None) -> Any:
        """What a class or its bases define under this name, or MISSING."""
        if after is None and (id(kind), name) in self._inherited:
            return self._inherited[id(kind), name][1]
        bases, found = bases_of(kind), MISSING
        for base in bases if after is None else bases[bases.index(after) + 1 :]:
            if _flags_of(base) & _IMMUTABLE_TYPE or self.ages.is_new(base):
                found = CLASS_ENTRY.get(base, name)
            else:
                label = f"{base.__name__}.{name}"
                found = self.name(self.log.read(CLASS_ENTRY, base, name, label), label)
            if found is not MISSING:
                break
        if after is None and type(found) is not int:  # it may be a counter, or read as one
            self._inherited[id(kind), name] = kind, found
        return found

    def was_made(self, value: Any, reached: Collection[int]) -> bool:
        """After the call. `reached` has the ids of all that was found in old places."""
        if self.ages.was_made(value):
            return True
        is_unlisted = type(value) is dict and not (gc.is_tracked(value) or self.ages.was_old(value))
        is_doubtful = type(value) is dict and id(value) in self.doubtful
        return (is_unlisted or is_doubtful) and id(value) not in reached

    def let_go(self) -> None:
        self.ages.let_go()
        self._loose.clear()
        self._inherited.clear()

    def _defines(self, descriptor: Any, name: str) -> bool:
        return any(name in vars(base) for base in bases_of(type(descriptor)))

    def _bind(self, found: Any, owner: Any, name: str) -> Any:
        """What a class's attribute becomes when it is looked up on an instance."""
        kind = type(found)
        if kind is FunctionType:
            return MethodType(found, owner)
        if kind is property and type(found.fget) is FunctionType:
            self.closures.note(found.fget)
            return Awaited(found.fget.__code__)
        if name == "__dict__" and not is_a(owner, type):
            attributes = self.attributes_of(owner, self.is_old(owner))
            return UNKNOWN if attributes is None else attributes
        if name == "__class__":
            return type(owner)
        if kind is MemberDescriptorType:
            label = f"{self.name_of(owner)}.{name}"
            is_watched = self.is_old(owner) and not is_a(owner, _INERT)
            value = (
                self.log.read(FIELD, owner, found, label) if is_watched else FIELD.get(owner, found)
            )
            return self.name(value, label)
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
        if type(found) in (FunctionType, *_NATIVE_METHODS) or not self._defines(found, "__get__"):
            return found
        getter = self.inherited(type(found), "__get__")
        return Awaited(getter.__code__) if type(getter) is FunctionType else UNKNOWN

    def _indexed(self, owner: Any, key: Any) -> Any:
        if not self.is_old(owner):
            return ITEM.get(owner, key)
        label = self._label(owner, key)
        return self.name(self.log.read(ITEM, owner, key, label), label)

    def _label(self, owner: Any, key: Any) -> str:
        name = self.name_of(owner)
        if type(key) is str and name.startswith("vars("):
            return f"{name[5:-1]}.{key}"
        if type(key) is str and name.endswith(("._modules", "._parameters", "._buffers")):
            return f"{name.rpartition('.')[0]}.{key}"
        return f"{name}[{key!r}]" if type(key) in (int, str) else f"{name}[...]"

    def _hand_over_container(self, container: Any, is_deep: bool) -> None:
        if not self.is_old(container):
            if is_deep and (id(container), True) not in self._searched:
                # It may change, so it is only kept from being searched within itself.
                self._searched.add((id(container), True))
                self._hand_over_items(container, _pairs(places.contents(container)), True)
                self._searched.remove((id(container), True))
            return
        if (id(container), is_deep) in self._searched:
            return
        self._searched.add((id(container), is_deep))
        name = self.name_of(container)
        if places.LENGTH.get(container, None) > MOST_ITEMS:
            self.log.causes[f"it may read all of `{name}`, which is too long to compare"] = None
            return
        self.log.read_contents(container, name)
        self._hand_over_items(container, _pairs(places.contents(container)), is_deep)

    def _hand_over_items(self, container: Any, pairs: Any, is_deep: bool) -> None:
        for key, item in pairs:
            if item is UNKNOWN or is_plain(item):
                continue
            self.name(item, self._label(container, key))
            if is_deep or is_a(item, MethodType):
                self.hand_over(item, is_deep)
            if not is_a(item, (Tensor, tuple, *_INERT)):
                self._note_loose(item)

    def _note_loose(self, item: Any) -> None:
        if id(item) not in self._loose_ids and self.is_old(item):
            self._loose_ids.add(id(item))
            keys = [(key,) for key in dict.keys(item) if is_plain(key)] if is_a(item, dict) else []
            for key in (*keys, *(attributes_of(item) or ())):
                self._loose[key].append(item)

    def _use_native_state(self, value: Any) -> None:
        """It is an old object, some of which keep their state where no place reaches it."""
        name = self.name_of(value)
        if is_array(value):
            if _form_of_array(value)[1] <= MOST_ARRAY_BYTES:
                self.log.read(DERIVED, value, _bytes_of_array, name)
            else:
                self.log.read(DERIVED, value, too_large, name)
        elif _is_random(value):
            self.log.causes[f"it draws from `{name}`, a generator of Python or NumPy"] = None
        elif is_a(value, torch.jit.ScriptModule if hasattr(torch.jit, "ScriptModule") else ()):
            self.log.read(DERIVED, value, _is_training, f"{name}.training")
        elif not is_a(value, IOBase):
            advance = self.inherited(type(value), "__next__")
            if advance is not MISSING and type(advance) is not FunctionType:
                self.log.causes[f"the function itself changes `{name}`, an iterator"] = None


def attributes_of(owner: Any) -> dict[str, Any] | None:
    """The object's `__dict__`, if it has an ordinary one."""
    if is_a(owner, threading.local):
        return threading.local.__getattribute__(owner, "__dict__")  # type: ignore[no-any-return]
    for base in bases_of(type(owner)):
        found: Any = vars(base).get("__dict__")
        if type(found) in (GetSetDescriptorType, MemberDescriptorType):
            attributes = found.__get__(owner)
            return attributes if is_a(attributes, dict) else None
    return None


def is_array(value: Any) -> bool:
    return any(places.is_numpys(base, "ndarray") for base in bases_of(type(value)))


def is_key(key: Any) -> bool:
    """Whether hashing and comparing it runs no code but Python's and torch's own."""
    if type(key) is tuple:
        return all(map(is_key, key))
    if key is UNKNOWN:
        return False
    return is_plain(key) or is_a(key, Tensor) or type(key).__hash__ is object.__hash__


def too_large(array: Any) -> None:
    """The key of a place that stands for the elements of an array that cannot be compared."""


def _pairs(items: Any) -> Any:
    return items.items() if type(items) is dict else enumerate(items)


def _behind_proxy(owner: Any) -> Any:
    return owner.__repr__.__self__ if type(owner) in weakref.ProxyTypes else owner


def _ndarray(array: Any) -> Any:
    return next(base for base in bases_of(type(array)) if places.is_numpys(base, "ndarray"))


def _form_of_array(array: Any) -> tuple[Any, ...]:
    own = vars(_ndarray(array))
    return (
        own["shape"].__get__(array),
        own["nbytes"].__get__(array),
        own["dtype"].__get__(array).str,
    )


def _bytes_of_array(array: Any) -> tuple[Any, ...]:
    return *_form_of_array(array), _ndarray(array).tobytes(array)


def _is_position(array: Any, key: Any) -> bool:
    """Whether the key picks one number."""
    indices = key if type(key) is tuple else (key,)
    is_exact = type(array) is _ndarray(array) and array.dtype.kind in "biufc"
    return is_exact and len(indices) == array.ndim and all(type(each) is int for each in indices)


def _is_random(value: Any) -> bool:
    names = ("RandomState", "Generator", "BitGenerator")
    return is_a(value, random.Random) or any(
        places.is_numpys(base, name) for base in bases_of(type(value)) for name in names
    )


def _is_training(module: Any) -> bool:
    return bool(module.training)
