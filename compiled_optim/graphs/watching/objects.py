"""What is known of the objects that a call meets: their names, their ages and their classes."""

import gc
from collections.abc import Callable, Collection
from io import IOBase
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

from torch import Tensor

from . import places
from .ages import Ages
from .arrays import is_array
from .closures import Closures
from .log import AccessLog
from .places import CLASS_ENTRY, ENTRY, MISSING, attributes_of, bases_of, is_a

# Stands for a value that native code has computed.
UNKNOWN: Any = object()
# Native code that gets one of these can read nothing that a graph would have to follow.
INERT_TYPES = (FunctionType, BuiltinFunctionType, MethodType, CodeType, type, ModuleType, IOBase)


class PendingResult(NamedTuple):
    """A value that the next call of this code will return."""

    code: CodeType


class Objects:
    """`on_tensor` is told of each tensor that code looks at, and says whether it is an old one."""

    def __init__(self, log: AccessLog, on_tensor: Callable[[Tensor], bool]) -> None:
        self._log = log
        self._on_tensor = on_tensor
        self.ages = Ages()
        self.closures = Closures()
        # The ids of those that pass for old only because the collector does not list them.
        self.maybe_new: set[int] = set()
        self._names: dict[int, str] = {}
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

    def name_of_item(self, owner: Any, key: Any) -> str:
        """What messages call `owner[key]`."""
        name = self.name_of(owner)
        if type(key) is str and name.startswith("vars("):
            return f"{name[5:-1]}.{key}"
        if type(key) is str and name.endswith(("._modules", "._parameters", "._buffers")):
            return f"{name.rpartition('.')[0]}.{key}"
        return f"{name}[{key!r}]" if type(key) in (int, str) else f"{name}[...]"

    def is_old(self, value: Any) -> bool:
        """Whether the value is from before the call. Only such objects have places in the log."""
        if self.ages.was_seen_as_old(value):
            return True
        if is_a(value, Tensor):
            return self._on_tensor(value)
        if value is UNKNOWN or self.ages.is_new(value):
            return False
        if type(value) is dict or is_array(value):
            self.maybe_new.add(id(value))
        return True

    def load_global(self, scope: dict[str, Any], name: str) -> Any:
        return self.name(self._log.read(ENTRY, scope, name, name), name)

    def attributes_of(self, owner: Any, is_old: bool) -> dict[str, Any] | None:
        """The object's `__dict__`. That of an old object counts as old, even if just made."""
        attributes = attributes_of(owner)
        if is_old and attributes is not None and not self.ages.was_seen_as_old(attributes):
            self.ages.mark_old(attributes)
            self._names[id(attributes)] = f"vars({self.name_of(owner)})"
            if is_a(owner, Tensor):  # it may be a new view of old memory
                self.maybe_new.add(id(attributes))
            elif not places.is_immutable_type(type(owner)):
                self._log.read(places.TYPE, owner, None, f"type({self.name_of(owner)})")
        return attributes

    def inherited(self, kind: type, name: str, after: type | None = None) -> Any:
        """What a class or its bases define under this name, or MISSING."""
        if after is None and (id(kind), name) in self._inherited:
            return self._inherited[id(kind), name][1]
        bases = bases_of(kind)
        if after is not None:
            bases = bases[bases.index(after) + 1 :]
        found = MISSING
        for base in bases:
            if places.is_immutable_type(base) or self.ages.is_new(base):
                found = CLASS_ENTRY.get(base, name)
            else:
                label = f"{base.__name__}.{name}"
                found = self.name(self._log.read(CLASS_ENTRY, base, name, label), label)
            if found is not MISSING:
                break
        if after is None and type(found) is not int:  # it may be a counter, or read as one
            self._inherited[id(kind), name] = kind, found
        return found

    def was_made(self, value: Any, reached: Collection[int]) -> bool:
        """Whether the call, which has ended, made it. `reached` has the ids found in old places."""
        if self.ages.was_made(value):
            return True
        is_unlisted = type(value) is dict and not (gc.is_tracked(value) or self.ages.was_old(value))
        may_be_new = type(value) is dict and id(value) in self.maybe_new
        return (is_unlisted or may_be_new) and id(value) not in reached

    def let_go(self) -> None:
        self.ages.let_go()
        self.forget_inherited()

    def forget_inherited(self) -> None:
        """Drop the cached results of `inherited`, since a class may have changed."""
        self._inherited.clear()
