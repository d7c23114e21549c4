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
from .objects import UNKNOWN, Awaited, Objects, is_array, is_key
from .places import DERIVED, MISSING, is_a

# These do not look inside their arguments, and those not inside their arguments' items.
_BLIND = {*map(id, (isinstance, issubclass, id, callable, print, weakref.ref))}
_SHALLOW = {*map(id, (enumerate, zip, reversed, iter, next, list, tuple, dict, set, any, all))}
# Stands for any callable that looks attributes up in native code.
_ANY_GETTER = attrgetter("any")
_SEEDING = ("manual_seed", "seed")


def call(objects: Objects, callee: Any, args: list[Any], keywords: list[Any]) -> Any:
    """Note what a call is about to do, and return its result as far as that is known."""
    kind = type(callee)
    if kind is FunctionType:
        return Awaited(callee.__code__)
    if kind is MethodType:
        if type(callee.__func__) is FunctionType:
            objects.closures.note(callee.__func__)
        return call(objects, callee.__func__, [callee.__self__, *args], keywords)
    if is_a(callee, partial):
        objects.hand_over(callee.keywords)
        given = [*keywords, *callee.keywords.values()]
        return call(objects, objects.name(callee.func, ""), [*callee.args, *args], given)
    if kind in (BuiltinFunctionType, MethodWrapperType) and not _is_function(callee):
        return _call_method(objects, callee.__self__, callee.__name__, args, keywords)
    if kind in (MethodDescriptorType, WrapperDescriptorType) and args:
        return _call_method(objects, args[0], callee.__name__, args[1:], keywords)
    if (result := _call_builtin(objects, callee, args)) is not MISSING:
        return result
    if type(method := objects.inherited(kind, "__call__")) is FunctionType:
        return Awaited(method.__code__)
    if is_a(callee, type) and _is_made_in_python(objects, callee):
        start = objects.inherited(callee, "__init__")
        return Awaited(start.__code__) if type(start) is FunctionType else UNKNOWN
    for argument in (*args, *keywords):
        objects.hand_over(argument, is_deep=id(callee) not in _SHALLOW)
    return UNKNOWN


def _is_function(callee: Any) -> bool:
    return callee.__self__ is None or is_a(callee.__self__, (ModuleType, type))


def _is_made_in_python(objects: Objects, kind: type) -> bool:
    return any(type(objects.inherited(kind, n)) is FunctionType for n in ("__init__", "__new__"))


def _call_builtin(objects: Objects, callee: Any, args: list[Any]) -> Any:
    """MISSING unless it is one of those whose doings are known."""
    if id(callee) in _BLIND:
        return UNKNOWN
    if type(callee) is weakref.ref:
        return callee()
    if not args:
        return MISSING
    if callee is getattr or callee is hasattr or callee is setattr or callee is delattr:
        return _reflect(objects, callee, *args) if len(args) > 1 else MISSING
    if callee is len or callee is bool:
        objects.measure(args[0], places.LENGTH if callee is len else places.IS_FILLED)
        return UNKNOWN
    if callee is vars:
        return objects.attribute(args[0], "__dict__")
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
                objects.hand_over_attributes(owner)
    return MISSING


def _reflect(objects: Objects, function: Any, owner: Any, name: Any, *default: Any) -> Any:
    if type(name) is not str:
        objects.hand_over_attributes(owner)
    elif function is setattr or function is delattr:
        objects.store_attribute(owner, name)
    else:
        found = objects.attribute(owner, name)
        if found is UNKNOWN or type(found) is Awaited:  # it may come to the default
            for value in default:
                objects.hand_over(value)
        if function is getattr:
            return found
    return UNKNOWN


def _call_method(
    objects: Objects, owner: Any, name: str, args: list[Any], keywords: list[Any]
) -> Any:
    """A native method, which may be one that a class's own `__setattr__` ends in."""
    first = args[0] if args else UNKNOWN
    if name in ("__getattribute__", "__setattr__", "__delattr__"):
        if type(first) is not str:
            objects.hand_over_attributes(owner)
        elif name != "__getattribute__":
            objects.store_plain_attribute(owner, first)
        elif (found := objects.plain_attribute(owner, first)) is not MISSING:
            return found
        return UNKNOWN
    if name in ("__reduce_ex__", "__reduce__", "__getstate__"):  # as in `copy.copy`
        objects.hand_over_attributes(owner)
    if name == "__getitem__":
        return objects.plain_item(owner, first)
    if name == "__setitem__":
        objects.store_plain_item(owner, first)
        return UNKNOWN
    if base := places.container_base(owner):
        return _call_containers(objects, owner, base, name, args)
    if is_a(owner, ContextVar) and name == "get":
        objects.log.read(DERIVED, owner, _value_of_variable, objects.name_of(owner))
    elif is_a(owner, torch.Generator) and name in _SEEDING:
        objects.log.causes["it seeds a generator of torch, which a replay would not do"] = None
    elif is_array(owner) or not is_a(owner, torch.Tensor):
        objects.hand_over(owner)
    for argument in (*args, *keywords):
        objects.hand_over(argument, is_deep=True)
    return UNKNOWN


def _call_containers(objects: Objects, owner: Any, base: type, name: str, args: list[Any]) -> Any:
    if name == "append":
        if objects.is_old(owner):
            objects.log.append(owner, objects.name_of(owner))
        return UNKNOWN
    is_lookup = issubclass(base, dict) and name in ("get", "setdefault", "__contains__")
    if is_lookup and args and is_key(args[0]):
        found = objects.entry(owner, args[0])
        if found is MISSING:
            found = args[1] if len(args) > 1 else None
        return UNKNOWN if name == "__contains__" else found
    objects.hand_over(owner)
    for argument in args:
        objects.hand_over(argument)
    return UNKNOWN


def _value_of_variable(variable: ContextVar[Any]) -> Any:
    return variable.get(MISSING)
