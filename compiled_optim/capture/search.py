"""Searches a function's closure and globals for all that it may read, without running it.

A path that the code spells out, such as `args.entropy`, is followed exactly. Where an object is
handed on, the search takes every item of a container, every attribute of the user's objects that
the user's code names anywhere, and the numbers and tensors of a library's objects.
"""

import functools
import inspect
import os
import random
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from io import IOBase
from operator import getitem
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from .._torch import modes, private
from ..optimizers.base import BaseOptimizer
from ..runtime import Contents
from .bytecode import Access, Hop, is_library, mentions
from .reads import MISSING, Getter, Place, is_constant, read

# A longer container is watched as a whole, and its items are not searched.
_MOST_ITEMS = 10_000
_SEQUENCES = (list, tuple, deque)
# Python calls these without naming them.
_IMPLICIT = {"forward", "backward", "__call__", "__getitem__", "__getattr__", "__iter__"}
_IMPLICIT |= {"__next__", "__enter__", "__exit__", "__bool__", "__float__", "__len__"}
# With these, code can read an attribute that it does not name.
_REFLECTION = {"vars", "asdict", "astuple", "__dict__"}


class Search:
    """`known` has objects that the function uses, which its code may not lead to."""

    def __init__(self, function: Any, arguments: Iterable[Any], known: Iterable[Any]) -> None:
        self.places: dict[tuple[Getter, int, Any], Place] = {}
        self.tensors: list[tuple[str, Tensor]] = []
        self.modules: list[nn.Module] = []
        self.optimizers: list[Optimizer] = []
        # Python's and NumPy's sources of random numbers.
        self.generators: list[tuple[str, Any]] = []
        self.iterators: list[str] = []

        self._seen: dict[Any, Any] = {}
        self._names = set(_IMPLICIT)
        # The user's objects that are handed on, each with the names that are yet to be followed.
        self._open: list[tuple[str, Any, set[str]]] = []
        # The function's own package is the user's, even if it is installed.
        self._package = _package_of(function)

        self._pending: deque[tuple[str, Any]] = deque([("self", function)])
        # In turns, so that things go by the names that the code has for them.
        for roots in (arguments, known):
            self._pending += [(type(each).__name__, each) for each in roots]
            while self._pending:
                while self._pending:
                    self._visit(*self._pending.popleft())
                self._follow_names()

    def _follow_names(self) -> None:
        known = None
        while known != (known := (len(self._names), len(self._open))):
            for name, owner, left in self._open:
                takes_all = not self._names.isdisjoint(_REFLECTION)
                for key in sorted(left if takes_all else left & self._names):
                    left.remove(key)
                    self._follow(name, owner, (key,))

    def _watch(self, get: Getter, owner: Any, key: Any, name: str) -> Any:
        """Note a place, and return its value. One that is new at each look cannot be compared."""
        value = read(get, owner, key)
        if value is not MISSING and (is_constant(value) or value is read(get, owner, key)):
            self.places.setdefault((get, id(owner), key), Place(get, owner, key, name, value))
        return value

    def _follow(self, name: str, value: Any, hops: tuple[Hop, ...], is_store: bool = False) -> None:
        for at, hop in enumerate(hops):
            if (inner := self._hop(name, value, hop)) is MISSING:
                if is_store and at == len(hops) - 1 and not isinstance(value, Tensor):
                    return  # it is not there yet
                self._names.update(each for each in hops[at:] if isinstance(each, str))
                break
            name, value = name + (f".{hop}" if isinstance(hop, str) else f"[{hop[0]!r}]"), inner
        else:
            if is_store:
                return
        self._pending.append((name, value))

    def _hop(self, name: str, owner: Any, hop: Hop) -> Any:
        """What the hop leads to, or MISSING if the owner must be taken whole."""
        if isinstance(owner, Tensor) or _is_array(owner) or is_constant(owner):
            return MISSING
        if not isinstance(hop, str):
            (key,) = hop
            is_there = isinstance(owner, _SEQUENCES) or (
                isinstance(owner, Mapping) and key in owner
            )
            return self._watch(getitem, owner, key, f"{name}[{key!r}]") if is_there else MISSING
        if isinstance(owner, ModuleType) and not self._is_users(owner):
            return read(getattr, owner, hop)
        if isinstance(owner, nn.Module):
            self._pending.append((name, _Used(owner)))
            for registry in private.registries(owner):
                if hop in registry:
                    return registry[hop]
        definitions = [vars(base)[hop] for base in type(owner).__mro__ if hop in vars(base)]
        if hop not in getattr(owner, "__dict__", ()):
            # All that a class and its bases define, since `super()` may be called.
            code = [getattr(each, "fget", each) for each in definitions]
            code = [each for each in code if isinstance(each, FunctionType)]
            if code and self._is_users(inspect.unwrap(code[0])):
                self._pending.extend((name, MethodType(each, owner)) for each in code)
                return _Computed
        return self._watch(getattr, owner, hop, f"{name}.{hop}")

    def _visit(self, name: str, value: Any) -> None:
        if isinstance(value, _Used):
            self._visit_module(name, value.module)
            return
        is_method = isinstance(value, MethodType)
        key = (id(value.__func__), id(value.__self__)) if is_method else id(value)
        if value is MISSING or value is _Computed or is_constant(value) or key in self._seen:
            return
        self._seen[key] = value
        if isinstance(value, Tensor):
            self.tensors.append((name, value))
        elif is_method:
            self._visit_function(name, value.__func__, value.__self__)
        elif isinstance(value, FunctionType):
            self._visit_function(name, value, MISSING)
        elif isinstance(value, functools.partial):
            self._pending += [(name, value.func), *((name, each) for each in value.args)]
            self._pending += value.keywords.items()
        elif _is_random(value):
            self.generators.append((name, value))
        elif inspect.isroutine(value):
            self._pending.append((name.rpartition(".")[0], getattr(value, "__self__", None)))
        elif _is_array(value):
            self._watch(_digest, value, None, name)
        elif isinstance(value, Optimizer):
            self._visit_optimizer(name, value)
        else:
            self._visit_object(name, value)

    def _visit_function(self, name: str, function: Any, owner: Any) -> None:
        if inner := getattr(function, "__wrapped__", None):
            self._pending.append((name, inner if owner is MISSING else MethodType(inner, owner)))
        if not (isinstance(function, FunctionType) and self._is_users(function)):
            if not inner:
                self._pending.append((name.rpartition(".")[0] or name, owner))
            return
        code = function.__code__
        positional = code.co_varnames[: code.co_argcount]
        given = dict(zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False))
        given |= function.__kwdefaults__ or {}
        if positional and owner is not MISSING:
            given[positional[0]] = owner
        elif not inner:
            self._pending.append((name, owner))
        if "super" in code.co_names:
            self._pending.append((name, owner))
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        self._names |= mentions(code).names | (_REFLECTION & {*code.co_names})
        for access in mentions(code).accesses:
            value = self._root(access, function.__globals__, cells, given)
            # An argument may be another object than its default.
            if value is MISSING or (access.name in given and value is not owner):
                self._names.update(hop for hop in access.hops if isinstance(hop, str))
            if value is not MISSING:
                self._follow(access.name, value, access.hops, access.is_store)

    def _root(self, access: Access, scope: dict[str, Any], cells: Any, given: Any) -> Any:
        name = access.name
        if access.scope == "global":
            return self._watch(getitem, scope, name, name)
        if name in cells:
            return self._watch(getattr, cells[name], "cell_contents", name)
        return given.get(name, MISSING)

    def _visit_optimizer(self, name: str, optimizer: Optimizer) -> None:
        """Ours are followed by their engines. Of any other, a graph freezes every number."""
        self.optimizers.append(optimizer)
        if not isinstance(optimizer, BaseOptimizer):
            self._follow(name, optimizer, ("param_groups",))
            self._follow(name, optimizer, ("state",))

    def _visit_module(self, name: str, module: nn.Module) -> None:
        if (key := (id(module), "module")) in self._seen:
            return
        self._seen[key] = module
        self.modules.append(module)
        children, _, buffers = private.registries(module)
        self._pending += [(f"{name}.{key}", child) for key, child in children.items()]
        self._pending += [
            (name, h) for hooks in modes.forward_hooks(module) for h in hooks.values()
        ]
        for buffer in [*buffers.keys()]:
            self._watch(getitem, buffers, buffer, f"{name}.{buffer}")
        if "training" in vars(module):  # TorchScript keeps it elsewhere
            self._watch(getitem, vars(module), "training", f"{name}.training")

    def _visit_object(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module):
            self._visit_module(name, value)
        elif isinstance(value, (*_SEQUENCES, Mapping, set)):
            self._visit_container(name, value)
        elif isinstance(value, Iterator) and not isinstance(value, IOBase):
            self.iterators.append(name)
        kind = value if isinstance(value, type | ModuleType) else type(value)
        attributes = getattr(value, "__dict__", {})
        bases = kind.__mro__ if isinstance(kind, type) else (kind,)
        own = [
            base for base in bases if base in (Namespace, SimpleNamespace) or self._is_users(base)
        ]
        if own:
            keys = {*attributes, *(key for base in own for key in vars(base))}
            keys = {key for key in keys if key in _IMPLICIT or not key.startswith("__")}
            self._open.append((name, value, keys - _MODULE_OWN))
        if kind is not value and not (own and bases[len(own)] in (object, nn.Module)):
            self._visit_library_object(name, value, attributes)

    def _visit_library_object(self, name: str, value: Any, attributes: dict[str, Any]) -> None:
        for key, inner in [*attributes.items()]:
            is_setting = isinstance(value, nn.Module) and not key.startswith("_")
            is_part = isinstance(inner, Tensor | nn.Module | Optimizer | FunctionType | MethodType)
            if is_constant(inner) or is_part or (is_setting and key == "config"):
                self._watch(getitem, attributes, key, f"{name}.{key}")
                self._pending.append((f"{name}.{key}", inner))

    def _visit_container(self, name: str, container: Any) -> None:
        if isinstance(container, set) or len(container) > _MOST_ITEMS:
            self._watch(_is_unchanged, (Contents([container]), [container]), None, name)
            return
        self._watch(_length, container, None, name)
        for key in [*container] if isinstance(container, Mapping) else range(len(container)):
            item = f"{name}[{key!r}]" if is_constant(key) else f"{name}[...]"
            self._pending.append((item, self._watch(getitem, container, key, item)))

    def _is_users(self, thing: Any) -> bool:
        """Whether a function, class or Python module is the user's own."""
        home = str(thing.__name__ if isinstance(thing, ModuleType) else thing.__module__)
        if isinstance(thing, FunctionType):
            home, file = thing.__globals__.get("__name__", ""), thing.__code__.co_filename
        elif home in sys.builtin_module_names:
            return False
        else:
            # Some of a library's modules have no file, but the library has.
            homes = (sys.modules.get(name) for name in (home, home.split(".")[0]))
            files = (getattr(each, "__dict__", {}).get("__file__") for each in homes)
            file = next((each for each in files if each and os.path.isabs(each)), "")
        return home.split(".")[0] == self._package or not is_library(file)


def _package_of(function: Any) -> str | None:
    function = inspect.unwrap(getattr(function, "func", function))
    name = str(function.__module__).split(".")[0] if inspect.isroutine(function) else None
    return None if name in ("torch", __name__.split(".")[0], *sys.stdlib_module_names) else name


class _Used:
    """A module of which only some attribute is read."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module


class _Computed:
    """Stands for the result of the user's own method or property, whose code is searched."""


_MODULE_OWN = {*vars(nn.Module())}


def _is_array(value: Any) -> bool:
    return hasattr(type(value), "__array_interface__") and hasattr(type(value), "tobytes")


def _is_random(value: Any) -> bool:
    is_numpys = str(type(value).__module__).startswith("numpy.random")
    return isinstance(value, random.Random) or (is_numpys and hasattr(value, "standard_normal"))


def _digest(array: Any, _: None) -> int:
    return hash(array.tobytes())


def _length(container: Any, _: None) -> int:
    return len(container)


def _is_unchanged(watched: tuple[Contents, list[Any]], _: None) -> bool:
    return watched[0].hold(watched[1])
