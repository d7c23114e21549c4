"""What it means for the log when code calls something."""

import weakref
from contextvars import ContextVar
from functools import partial
from operator import attrgetter, methodcaller
from types import (
    BuiltinFunctionType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

import torch

from . import places
from .arrays import is_array
from .items import is_key
from .objects import UNKNOWN, PendingResult
from .places import DERIVED, MISSING, is_a
from .watcher import Watcher

# The ids of the functions that do not look inside their arguments.
_BLIND = set(map(id, (isinstance, issubclass, id, callable, print, weakref.ref)))
# The ids of those that do not look inside their arguments' items.
_SHALLOW = set(map(id, (enumerate, zip, reversed, iter, next, list, tuple, dict, set, any, all)))
# Stands for any callable that looks attributes up in native code.
_ANY_GETTER = attrgetter("any")
_SEEDING = ("manual_seed", "seed")


def call(watcher: Watcher, callee: Any, args: list[Any], keywords: list[Any]) -> Any:
    """Note what a call is about to do, and return its result as far as that is known."""
    kind = type(callee)
    if kind is FunctionType:
        return PendingResult(callee.__code__)
    if kind is MethodType:
        if type(callee.__func__) is FunctionType:
            watcher.objects.closures.note(callee.__func__)
        return call(watcher, callee.__func__, [callee.__self__, *args], keywords)
    if is_a(callee, partial):
        watcher.escapes.note(callee.keywords)
        function = watcher.objects.name(callee.func, "")
        return call(
            watcher, function, [*callee.args, *args], [*keywords, *callee.keywords.values()]
        )
    if kind in (BuiltinFunctionType, MethodWrapperType) and not _is_function(callee):
        return _call_method(watcher, callee.__self__, callee.__name__, args, keywords)
    if kind in (MethodDescriptorType, WrapperDescriptorType) and args:
        return _call_method(watcher, args[0], callee.__name__, args[1:], keywords)
    if (result := _call_builtin(watcher, callee, args)) is not MISSING:
        return result
    if type(method := watcher.objects.inherited(kind, "__call__")) is FunctionType:
        return PendingResult(method.__code__)
    if is_a(callee, type) and _is_made_in_python(watcher, callee):
        start = watcher.objects.inherited(callee, "__init__")
        return PendingResult(start.__code__) if type(start) is FunctionType else UNKNOWN
    for argument in (*args, *keywords):
        watcher.escapes.note(argument, is_deep=id(callee) not in _SHALLOW)
    return UNKNOWN


def _is_function(callee: Any) -> bool:
    return callee.__self__ is None or is_a(callee.__self__, (ModuleType, type))


def _is_made_in_python(watcher: Watcher, kind: type) -> bool:
    return any(
        type(watcher.objects.inherited(kind, n)) is FunctionType for n in ("__init__", "__new__")
    )


def _call_builtin(watcher: Watcher, callee: Any, args: list[Any]) -> Any:
    """MISSING unless it is one of those whose doings are known."""
    if id(callee) in _BLIND:
        return UNKNOWN
    if type(callee) is weakref.ref:
        return callee()
    if not args:
        return MISSING
    if callee is getattr or callee is hasattr or callee is setattr or callee is delattr:
        return _reflect(watcher, callee, *args) if len(args) > 1 else MISSING
    if callee is len or callee is bool:
        watcher.items.measure(args[0], places.LENGTH if callee is len else places.IS_FILLED)
        return UNKNOWN
    if callee is vars:
        return watcher.attributes.load(args[0], "__dict__")
    if len(args) == 1 and callee is type and args[0] is not UNKNOWN:
        return type(args[0])
    if callee is super and len(args) == 2 and not any(each is UNKNOWN for each in args):
        is_valid = any(args[0] is base for base in places.bases_of(type(args[1])))
        return super(*args) if is_valid else UNKNOWN
    if callee is attrgetter or callee is methodcaller:
        return _ANY_GETTER
    if any(is_a(each, (attrgetter, methodcaller)) for each in (callee, *args)):
        for argument in args:
            for owner in argument if type(argument) in (list, tuple) else [argument]:
                watcher.escapes.note_attributes(owner)
    return MISSING


def _reflect(watcher: Watcher, function: Any, owner: Any, name: Any, *default: Any) -> Any:
    """A call of `getattr`, `hasattr`, `setattr` or `delattr`."""
    if type(name) is not str:
        watcher.escapes.note_attributes(owner)
    elif function is setattr or function is delattr:
        watcher.attributes.store(owner, name)
    else:
        found = watcher.attributes.load(owner, name)
        if found is UNKNOWN or type(found) is PendingResult:  # it may come to the default
            for value in default:
                watcher.escapes.note(value)
        if function is getattr:
            return found
    return UNKNOWN


def _call_method(
    watcher: Watcher, owner: Any, name: str, args: list[Any], keywords: list[Any]
) -> Any:
    """A native method, which may be one that a class's own `__setattr__` ends in."""
    first = args[0] if args else UNKNOWN
    if name in ("__getattribute__", "__setattr__", "__delattr__"):
        if type(first) is not str:
            watcher.escapes.note_attributes(owner)
        elif name != "__getattribute__":
            watcher.attributes.store_plain(owner, first)
        elif (found := watcher.attributes.load_plain(owner, first)) is not MISSING:
            return found
        return UNKNOWN
    if name in ("__reduce_ex__", "__reduce__", "__getstate__"):  # as in `copy.copy`
        watcher.escapes.note_attributes(owner)
    if name == "__getitem__":
        return watcher.items.load_plain(owner, first)
    if name == "__setitem__":
        watcher.items.store_plain(owner, first)
        return UNKNOWN
    if base := places.container_base(owner):
        return _call_containers(watcher, owner, base, name, args)
    if is_a(owner, ContextVar) and name == "get":
        watcher.log.read(DERIVED, owner, _value_of_variable, watcher.objects.name_of(owner))
    elif is_a(owner, torch.Generator) and name in _SEEDING:
        watcher.log.add_fallback_reason(
            "it seeds a generator of torch, which a replay would not do"
        )
    elif is_array(owner) or not is_a(owner, torch.Tensor):
        watcher.escapes.note(owner)
    for argument in (*args, *keywords):
        watcher.escapes.note(argument, is_deep=True)
    return UNKNOWN


def _call_containers(watcher: Watcher, owner: Any, base: type, name: str, args: list[Any]) -> Any:
    if name == "append":
        if watcher.objects.is_old(owner):
            watcher.log.append(owner, watcher.objects.name_of(owner))
        return UNKNOWN
    is_lookup = issubclass(base, dict) and name in ("get", "setdefault", "__contains__")
    if is_lookup and args and is_key(args[0]):
        found = watcher.items.load_entry(owner, args[0])
        if found is MISSING:
            found = args[1] if len(args) > 1 else None
        return UNKNOWN if name == "__contains__" else found
    watcher.escapes.note(owner)
    for argument in args:
        watcher.escapes.note(argument)
    return UNKNOWN


def _value_of_variable(variable: ContextVar[Any]) -> Any:
    return variable.get(MISSING)
