"""The shape of a nested value, with a hole wherever a tensor differs from call to call.

Arguments, recurrent state, results and stored values are all described in this way. A template can
check another call's value, collect its tensors, and build the value anew around other tensors.
"""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from types import BuiltinFunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from compiled_optim._torch import modes
from compiled_optim.graphs.watching import places
from compiled_optim.graphs.watching.places import attributes_of, bases_of, is_a, is_same

_REBUILT = (OrderedDict, defaultdict, dict, list, deque, set, tuple, SimpleNamespace, object)


@dataclass(slots=True)
class Parts:
    """What fills the holes of the templates in one call."""

    # The tensors that come into it, and the mutable containers that they come in.
    tensors: list[Tensor] = field(default_factory=list)
    owners: list[Any] = field(default_factory=list)
    # The tensors that it gives back or stores, and the containers that it makes for them.
    outputs: list[Tensor] = field(default_factory=list)
    made: list[Any] = field(default_factory=list)


class Template:
    """By itself it matches anything, and stands for a value that the call never looks at."""

    def match(self, value: Any, parts: Parts) -> bool:
        """Whether the value has this shape. What fills its holes is added to `parts`."""
        return True

    def build(self, parts: Parts) -> Any:
        raise NotImplementedError

    def mismatch(self, value: Any) -> tuple["Template", Any]:
        """The innermost part of a value that does not match, with its template."""
        return self, value


@dataclass(slots=True)
class Constant(Template):
    """A value that is the same in every call."""

    value: Any

    def match(self, value: Any, parts: Parts) -> bool:
        return is_same(value, self.value)

    def build(self, parts: Parts) -> Any:
        return self.value


@dataclass(slots=True)
class AnyEvent(Template):
    """An event only orders streams, as FSDP's do. A graph has that order, so any will serve."""

    event: Any

    def match(self, value: Any, parts: Parts) -> bool:
        return is_event(value)

    def build(self, parts: Parts) -> Any:
        return self.event


def is_event(value: Any) -> bool:
    return is_a(value, (torch.Event, torch.cuda.Event))


@dataclass(slots=True)
class OldView(Template):
    """A tensor over memory that lasts from call to call."""

    tensor: Tensor

    def match(self, value: Any, parts: Parts) -> bool:
        own = self.tensor
        return value is own or (type(value) is Tensor is type(own) and value.is_set_to(own))

    def build(self, parts: Parts) -> Any:
        return self.tensor


@dataclass(slots=True)
class Input(Template):
    """A tensor that comes into the call, and may be another one each time."""

    kind: type[Tensor]
    shape: torch.Size
    dtype: torch.dtype
    # Recurrent state may still have the history of the call that made it.
    may_have_history: bool

    def match(self, value: Any, parts: Parts) -> bool:
        if type(value) is not self.kind or value.shape != self.shape:
            return False
        parts.tensors.append(value)
        is_data = not value.requires_grad or (self.may_have_history and not value.is_leaf)
        return is_data and value.dtype is self.dtype


@dataclass(slots=True)
class Output(Template):
    """A tensor that the call computes."""

    index: int

    def match(self, value: Any, parts: Parts) -> bool:
        parts.outputs.append(value)
        return is_a(value, Tensor)

    def build(self, parts: Parts) -> Any:
        return parts.outputs[self.index]


@dataclass(slots=True)
class Reference(Template):
    """The very object that stands at this index of one of the lists in `Parts`."""

    listing: str
    index: int

    def match(self, value: Any, parts: Parts) -> bool:
        return value is self.build(parts)

    def build(self, parts: Parts) -> Any:
        return getattr(parts, self.listing)[self.index]


@dataclass(slots=True)
class Tuple(Template):
    kind: type[tuple[Any, ...]]
    items: list[Template]

    def match(self, value: Any, parts: Parts) -> bool:
        if type(value) is not self.kind or len(value) != len(self.items):
            return False
        for template, item in zip(self.items, tuple.__iter__(value), strict=False):
            if not template.match(item, parts):
                return False
        return True

    def build(self, parts: Parts) -> Any:
        return rebuilt_tuple(self.kind, [item.build(parts) for item in self.items])

    def mismatch(self, value: Any) -> tuple[Template, Any]:
        is_like = type(value) is self.kind and len(value) == len(self.items)
        return _first_mismatch(zip(self.items, value, strict=True)) if is_like else (self, value)


@dataclass(slots=True)
class Layer:
    """The items of a container, or the attributes of an object."""

    keys: list[Any] | None
    items: list[Template]

    def match(self, contents: Any, parts: Parts) -> bool:
        if not self.has_keys_of(contents):
            return False
        values = contents if self.keys is None else contents.values()
        return all(each.match(item, parts) for each, item in zip(self.items, values, strict=True))

    def has_keys_of(self, contents: Any) -> bool:
        is_as_long = len(contents) == len(self.items)
        return is_as_long and (self.keys is None or all(map(is_same, contents, self.keys)))

    def build(self, parts: Parts) -> Any:
        values = [item.build(parts) for item in self.items]
        return values if self.keys is None else dict(zip(self.keys, values, strict=True))


@dataclass(slots=True)
class Mutable(Template):
    """A container or an object, with a layer for each place in which it keeps things."""

    kind: type
    layers: list[Layer]
    # The list in `Parts` that it goes into.
    listing: str
    # A deque's greatest length or a defaultdict's factory.
    setting: Any
    # The one object that it must be, if the function also reaches it in another way.
    identity: Any = None

    def match(self, value: Any, parts: Parts) -> bool:
        if type(value) is not self.kind or not (self.identity is None or self.identity is value):
            return False
        owners = owners_in(value)
        getattr(parts, self.listing).extend(listed(value, owners))
        pairs = zip(self.layers, owners, strict=True)
        return all(layer.match(places.contents(owner), parts) for layer, owner in pairs)

    def build(self, parts: Parts) -> Any:
        if self.kind is dict:
            plain: dict[Any, Any] = {}
            parts.made.append(plain)
            plain.update(self.layers[0].build(parts))
            return plain
        base: Any = next(base for base in _REBUILT if issubclass(self.kind, base))
        value = base.__new__(self.kind)
        if base is deque:
            deque.__init__(value, (), self.setting)
        elif base is defaultdict:
            defaultdict.__init__(value, self.setting)
        owners = owners_in(value)
        parts.made += listed(value, owners)
        for layer, owner in zip(self.layers, owners, strict=True):
            places.refill(owner, None, layer.build(parts))
        return value

    def mismatch(self, value: Any) -> tuple[Template, Any]:
        pairs: list[tuple[Template, Any]] = []
        for layer, owner in zip(self.layers, owners_in(value), strict=False):
            items = places.contents(owner)
            if type(value) is not self.kind or not layer.has_keys_of(items):
                return self, value
            pairs += zip(layer.items, items if layer.keys is None else items.values(), strict=True)
        return _first_mismatch(iter(pairs)) if pairs else (self, value)


def _first_mismatch(pairs: Iterator[tuple[Template, Any]]) -> tuple[Template, Any]:
    for template, item in pairs:
        if type(template) is not Reference:
            inner, value = template.mismatch(item)
            if type(inner) is not Reference and not inner.match(value, Parts()):
                return inner, value
    return Template(), None


def owners_in(value: Any) -> list[Any]:
    """Where an object keeps things: in itself, if it is a container or has slots, and in a dict."""
    if type(value) is dict or type(value) is list:
        return [value]
    owners = [value] if places.container_base(value) or places.slots_of(type(value)) else []
    attributes = attributes_of(value)
    return owners if attributes is None else [*owners, attributes]


def listed(value: Any, owners: list[Any]) -> list[Any]:
    """The entries that a value has in a list of `Parts`: itself, and its dict of attributes."""
    return owners if owners and owners[0] is value else [value, *owners]


def setting_of(value: Any) -> Any:
    if is_a(value, deque):
        return deque.maxlen.__get__(value)  # type: ignore[attr-defined]
    return value.default_factory if is_a(value, defaultdict) else None


def rebuilt_tuple(kind: Any, items: list[Any]) -> Any:
    if kind is tuple:
        return tuple(items)
    # torch's named results are no named tuples.
    return kind(items) if "n_fields" in vars(kind) else tuple.__new__(kind, items)


def can_rebuild(value: Any) -> bool:
    """Whether all that it holds is in its items, slots and attributes."""
    own = [base for base in bases_of(type(value)) if base not in _REBUILT]
    is_native = any(type(vars(base).get("__new__")) is BuiltinFunctionType for base in own)
    is_heap_type = all(places.is_heap_type(base) for base in own)
    return is_heap_type and not is_native and type(value) is not object


def is_data_container(value: Any) -> bool:
    """Whether it is a batch or a record, as opposed to a model or a trainer."""
    kind = type(value)
    bases = bases_of(kind)
    is_record = any("__dataclass_fields__" in vars(base) for base in bases)
    is_container = is_a(value, (dict, list, deque)) or any(base is Mapping for base in bases)
    if not (is_record or is_container or modes.is_registered_container(kind)):
        return False
    if kind is list or kind is dict:
        return True
    held = (attributes_of(value) or {}).values()
    return can_rebuild(value) and not any(is_a(each, (nn.Module, Optimizer)) for each in held)
