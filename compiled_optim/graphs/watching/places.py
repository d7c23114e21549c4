"""The places in which Python keeps values, read and written without running anybody's code."""

import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum
from numbers import Number
from operator import getitem, setitem
from types import GetSetDescriptorType, MemberDescriptorType, MethodType
from typing import Any, NamedTuple

import torch


class _Missing:
    def __repr__(self) -> str:
        return "nothing"


# What a place holds if there is nothing in it.
MISSING: Any = _Missing()

_PLAIN = (int, float, complex, str, bytes, type(None), range, torch.dtype, torch.device, torch.Size)
_CONTAINERS = (OrderedDict, dict, list, deque, set)
bases_of: Callable[[type], tuple[type, ...]] = vars(type)["__mro__"].__get__
_flags_of: Callable[[type], int] = vars(type)["__flags__"].__get__
# CPython's Py_TPFLAGS_IMMUTABLETYPE and Py_TPFLAGS_HEAPTYPE.
_IMMUTABLE_TYPE = 1 << 8
_HEAP_TYPE = 1 << 9


def is_a(value: Any, kinds: Any) -> bool:
    """`isinstance` would ask a lazy proxy for its class, and so wake it."""
    return issubclass(type(value), kinds)


def is_plain(value: Any) -> bool:
    """Whether it cannot change in place, and so is told from another by `==`."""
    return is_a(value, _PLAIN) or any(
        base is Enum or base is Number or is_numpys(base, "generic")
        for base in bases_of(type(value))
    )


def is_immutable_type(kind: type) -> bool:
    return bool(_flags_of(kind) & _IMMUTABLE_TYPE)


def is_heap_type(kind: type) -> bool:
    return bool(_flags_of(kind) & _HEAP_TYPE)


def is_numpys(kind: type, name: str) -> bool:
    return kind.__name__ == name and kind.__module__.startswith("numpy")


def is_same(new: Any, old: Any) -> bool:
    """Whether code could not tell the two apart."""
    if new is old:
        return True
    if type(new) is not type(old):
        return False
    if type(new) is tuple:
        return len(new) == len(old) and all(map(is_same, new, old))
    if type(new) is MethodType:  # each lookup makes a new one
        return new.__func__ is old.__func__ and new.__self__ is old.__self__
    return is_plain(new) and bool(new == old)


def container_base(value: Any) -> Any:
    """The built-in container that it is an instance of, or None."""
    kind = type(value)
    return next((base for base in _CONTAINERS if issubclass(kind, base)), None)


def slots_of(kind: type) -> list[Any]:
    """The descriptors of a class's `__slots__`."""
    own = [vars(base) for base in bases_of(kind) if "__slots__" in vars(base)]
    return [each for names in own for each in names.values() if type(each) is MemberDescriptorType]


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


def contents(owner: Any, _: None = None) -> Any:
    """A dict or a list of all that a container holds, or that an object has in its slots."""
    base = container_base(owner)
    if base is None:
        return {slot: _get_field(owner, slot) for slot in slots_of(type(owner))}
    return dict(base.items(owner)) if issubclass(base, dict) else list(base.__iter__(owner))


def keyed_items(items: Any) -> Iterable[tuple[Any, Any]]:
    """What `contents` has returned, as pairs of a key or an index and its item."""
    return items.items() if type(items) is dict else enumerate(items)


def refill(owner: Any, _: None, items: Any) -> None:
    """The inverse of `contents`."""
    base = container_base(owner)
    if base is None:
        for slot, value in items.items():
            _put_field(owner, slot, value)
        return
    base.clear(owner)
    if issubclass(base, dict):
        for key, value in items.items():
            base.__setitem__(owner, key, value)
    elif base is set:
        set.update(owner, items)
    else:
        base.extend(owner, items)


def have_same_contents(new: Any, old: Any) -> bool:
    if len(new) != len(old):
        return False
    if type(old) is dict:
        return all(map(is_same, new, old)) and all(map(is_same, new.values(), old.values()))
    return all(map(is_same, new, old))


def _get_entry(owner: dict[Any, Any], key: Any) -> Any:
    return dict.get(owner, key, MISSING)


def _put_entry(owner: dict[Any, Any], key: Any, value: Any) -> None:
    base = OrderedDict if is_a(owner, OrderedDict) else dict
    if value is not MISSING:
        base.__setitem__(owner, key, value)
    elif dict.__contains__(owner, key):
        base.__delitem__(owner, key)


def _get_class_entry(owner: type, name: str) -> Any:
    return vars(type)["__dict__"].__get__(owner).get(name, MISSING)


def _put_class_entry(owner: type, name: str, value: Any) -> None:
    if value is not MISSING:
        type.__setattr__(owner, name, value)
    elif _get_class_entry(owner, name) is not MISSING:
        type.__delattr__(owner, name)


def _get_item(owner: Any, index: Any) -> Any:
    try:
        return getitem(owner, index)
    except IndexError:
        return MISSING


def _get_field(owner: Any, descriptor: Any) -> Any:
    try:
        return descriptor.__get__(owner)
    except (AttributeError, ValueError):  # an empty slot or cell
        return MISSING


def _put_field(owner: Any, descriptor: Any, value: Any) -> None:
    if value is not MISSING:
        descriptor.__set__(owner, value)
    elif _get_field(owner, descriptor) is not MISSING:
        descriptor.__delete__(owner)


def _length(owner: Any, _: None) -> int:
    return int(container_base(owner).__len__(owner))


class Kind(NamedTuple):
    """How to read and write one kind of place, given its owner and its key."""

    get: Callable[[Any, Any], Any]
    # None if a replay cannot write it.
    put: Callable[[Any, Any, Any], None] | None = None
    are_same: Callable[[Any, Any], bool] = is_same


# A key of a dict, which may be the attributes of an object or the globals of a module.
ENTRY = Kind(_get_entry, _put_entry)
CLASS_ENTRY = Kind(_get_class_entry, _put_class_entry)
# An index of a list, a deque or an array.
ITEM = Kind(_get_item, setitem)
# What a native descriptor keeps: a slot, a closure's variable or a tensor's `requires_grad`.
FIELD = Kind(_get_field, _put_field)
CONTENTS = Kind(contents, refill, have_same_contents)
LENGTH = Kind(_length)
IS_FILLED = Kind(lambda owner, _: _length(owner, None) > 0)
TYPE = Kind(lambda owner, _: type(owner))
# Its key is a function of the owner, such as the bytes of a small array.
DERIVED = Kind(lambda owner, function: function(owner))


@dataclass(slots=True, eq=False)
class Place:
    """Where Python keeps one value: an attribute, a key of a dict or a closure's variable."""

    kind: Kind
    owner: Any
    key: Any
    # As the user would write it.
    name: str
    # Its value before the call.
    before: Any
    # Whether the call has depended on that value.
    is_read: bool = False
    is_written: bool = False
    # Whether all that the call does with it is `+= constant`.
    is_counter: bool = False

    def get(self) -> Any:
        return self.kind.get(self.owner, self.key)

    def put(self, value: Any) -> None:
        assert self.kind.put is not None
        self.kind.put(self.owner, self.key, value)

    def holds(self) -> bool:
        """Whether it has the value that it had before the call."""
        return self.kind.are_same(self.get(), self.before)
