"""What comes into a call anew each time: its arguments, and its recurrent state.

Recurrent state is a value that a call reads and then replaces, as in `self.h = cell(x, self.h)`.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from compiled_optim._torch import modes, private
from compiled_optim.graphs.watching import places
from compiled_optim.graphs.watching.arrays import is_array
from compiled_optim.graphs.watching.log import AccessLog
from compiled_optim.graphs.watching.places import CONTENTS, ENTRY, FIELD, Place, is_a

from . import templates
from .templates import Constant, Input, Layer, Mutable, Parts, Reference, Template, Tuple

# A longer container counts as one object, whose tensors are not copied into a graph.
_MOST_ITEMS = 10_000
# The positional arguments, and the keywords as pairs.
Call = tuple[tuple[Any, ...], tuple[tuple[str, Any], ...]]


class Inputs:
    """Templates of one call's inputs, against which later calls are matched.

    Args:
        call: The arguments, before the call unless there is a `log`.
        recurrent: Places that the call has read and then given another value.
        log: What the call has read and written.
        reached: The ids of the objects that it has found in other places than its arguments.
        data: The ids of the tensors that required no gradient before it.
    """

    def __init__(
        self,
        call: Call,
        recurrent: Sequence[Place] = (),
        log: AccessLog | None = None,
        reached: Collection[int] = (),
        data: Collection[int] = (),
    ) -> None:
        describer = _InputDescriber(log, reached, data)
        self._args = describer.argument(call[0])
        self._keywords = describer.argument(call[1])
        self.recurrent = recurrent
        self._recurrent = [(place, describer.recurrent(place)) for place in recurrent]
        # Those of the described call.
        self.parts = describer.parts
        self._repeats = _repeats(self.parts.tensors)
        # The index of each tensor's first occurrence, and the strides of its copies.
        self.distinct = sorted(set(self._repeats)) if self._repeats else None
        self.strides = [_dense_strides(tensor) for tensor in self.parts.tensors]

    def match(self, call: Call) -> Parts | None:
        """The tensors and containers of this call's inputs, or None if it has other inputs."""
        parts = Parts()
        if not (self._args.match(call[0], parts) and self._keywords.match(call[1], parts)):
            return None
        for place, template in self._recurrent:
            if not template.match(place.owner if place.kind is CONTENTS else place.get(), parts):
                return None
        return parts if _repeats(parts.tensors) == self._repeats else None

    def difference(self, call: Call) -> tuple[str, bool] | None:
        """How this call's inputs differ, and whether the function has brought that about."""
        if self.match(call) is not None:
            return None
        parts = Parts()
        for template, arguments in zip((self._args, self._keywords), call, strict=True):
            if not template.match(arguments, parts):
                return _advice(*template.mismatch(arguments)), False
        for place, template in self._recurrent:
            if not template.match(place.owner if place.kind is CONTENTS else place.get(), parts):
                return changes_itself(place), True
        return "which of its arguments are one and the same tensor keeps changing", False

    def are_like_copies(self) -> bool:
        """Whether the described call's tensors each fill a storage, as their copies would."""
        if any(type(template) is not Constant for _, template in self._recurrent):
            return False
        return all(
            tensor.stride() == strides and tensor.nbytes == modes.storage_of(tensor).nbytes()
            for tensor, strides in zip(self.parts.tensors, self.strides, strict=True)
            if strides is not None
        )

    def copies(self, parts: Parts, device: torch.device) -> list[Tensor]:
        """Dense copies of a call's tensors on the device, with the same strides in each call."""
        found: dict[int, Tensor] = {}
        with torch.inference_mode(False):
            for tensor, strides in zip(parts.tensors, self.strides, strict=True):
                if id(tensor) not in found:
                    found[id(tensor)] = copy_to(device, tensor, strides)
        return [found[id(tensor)] for tensor in parts.tensors]


class _InputDescriber:
    """Makes templates of arguments and then of recurrent state, and collects their parts."""

    def __init__(
        self, log: AccessLog | None, reached: Collection[int], data: Collection[int]
    ) -> None:
        self._log = log
        self._reached = reached
        self._data = data
        self.parts = Parts()
        self._is_recurrent = False

    def argument(self, value: Any) -> Template:
        return self._describe(value)

    def recurrent(self, place: Place) -> Template:
        self._is_recurrent = True
        if place.kind is not CONTENTS:
            return self._describe(place.before)
        if (index := _index(self.parts.owners, place.owner)) is not None:
            return Reference("owners", index)
        # Only the items that the call has replaced are recurrent.
        items_now = places.keyed_items(places.contents(place.owner))
        return self._mutable(place.owner, {(_key(key), id(item)) for key, item in items_now})

    def _describe(self, value: Any) -> Template:
        if is_a(value, Tensor):
            return self._tensor(value)
        if places.is_plain(value):
            return Constant(value)
        if self._is_recurrent and templates.is_event(value):
            return templates.AnyEvent(value)
        if is_a(value, tuple):
            return Tuple(type(value), list(map(self._describe, tuple.__iter__(value))))
        if is_array(value) and not self._is_recurrent:
            raise TypeError("a graph cannot follow a NumPy array: pass torch.as_tensor(array)")
        if (index := _index(self.parts.owners, value)) is not None:
            return Reference("owners", index)
        is_long = places.container_base(value) and places.LENGTH.get(value, None) > _MOST_ITEMS
        if is_long or not templates.is_data_container(value):
            return Constant(value)
        return self._mutable(value)

    def _tensor(self, tensor: Tensor) -> Template:
        requires_grad = tensor.requires_grad and id(tensor) not in self._data
        if is_a(tensor, nn.Parameter) or (requires_grad and tensor.is_leaf):
            return Constant(tensor)
        if requires_grad and not self._is_recurrent:
            raise TypeError(
                "a gradient cannot flow out of a graph: detach() the argument, or compute it "
                "inside the function"
            )
        self.parts.tensors.append(tensor)
        return Input(type(tensor), tensor.shape, tensor.dtype, self._is_recurrent)

    def _mutable(self, value: Any, unchanged: Collection[Any] | None = None) -> Template:
        owners = templates.owners_in(value)
        self.parts.owners += templates.listed(value, owners)
        is_fixed = unchanged is not None or id(value) in self._reached
        layers = [self._layer(owner, unchanged or ()) for owner in owners]
        return Mutable(type(value), layers, "owners", None, value if is_fixed else None)

    def _layer(self, owner: Any, unchanged: Collection[Any]) -> Layer:
        items = self._log.contents_before(owner) if self._log else places.contents(owner)
        found: list[Template] = []
        for key, item in places.keyed_items(items):
            if (_key(key), id(item)) in unchanged:
                found.append(Constant(item))
            elif type(items) is dict and self._is_unread(owner, key) and not parts_in(item).tensors:
                found.append(Template())
            else:
                found.append(self._describe(item))
        return Layer(list(items) if type(items) is dict else None, found)

    def _is_unread(self, owner: Any, key: Any) -> bool:
        """Whether the call has never looked at an item, which may then differ from call to call.

        The file names in a batch are such items.
        """
        if self._log is None:
            return False
        return not any(
            place.is_read and (place.kind not in (ENTRY, FIELD) or places.is_same(place.key, key))
            for place in self._log.places_of(owner)
            if place.kind is not places.TYPE
        )


def parts_in(value: Any) -> Parts:
    """The tensors and the containers in a nested value."""
    describer = _InputDescriber(None, (), ())
    describer.recurrent(Place(ENTRY, None, None, "", value))
    return describer.parts


def _key(key: Any) -> Any:
    return key if type(key) in (int, str) else id(key)


def _index(items: list[Any], wanted: Any) -> int | None:
    return next((index for index, item in enumerate(items) if item is wanted), None)


def _repeats(tensors: list[Tensor]) -> list[int] | None:
    """For each tensor the index of its first occurrence, or None if all are different."""
    if len(set(map(id, tensors))) == len(tensors):
        return None
    first: dict[int, int] = {}
    return [first.setdefault(id(tensor), index) for index, tensor in enumerate(tensors)]


def _dense_strides(tensor: Tensor) -> tuple[int, ...] | None:
    is_plain = tensor.layout is torch.strided and type(tensor) is Tensor
    return torch.empty_like(tensor, device="meta").stride() if is_plain else None


def copy_to(device: torch.device, tensor: Tensor, strides: Sequence[int] | None = None) -> Tensor:
    source = readable_later(tensor.detach(), device)
    if strides is None:
        return source.to(device, copy=True, non_blocking=device.type == "cuda")
    copy = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=device)
    return copy.copy_(source, non_blocking=device.type == "cuda")


def readable_later(tensor: Tensor, device: torch.device) -> Tensor:
    """A GPU reads pinned memory when it comes to the copy, and the caller may have refilled it."""
    if tensor.is_cpu and device.type == "cuda" and tensor.is_pinned():
        return torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return tensor


def memories_of(tensors: Iterable[Tensor]) -> list[int]:
    return [modes.memory_of(private.local_shard(tensor)) for tensor in tensors]


def changes_itself(place: Place) -> str:
    return (
        f"the function itself changes `{place.name}`, which it also reads. Do that outside the "
        "function, or keep it in a tensor on the device"
    )


def _advice(template: Template, value: Any) -> str:
    if type(template) is not Constant or (is_a(value, Tensor) and not value.requires_grad):
        return "the shapes or the nesting of its arguments keep changing. Pad them to a few"
    if places.is_plain(value):
        return (
            f"an argument that is now {value!r} keeps changing. Pass it as a tensor, as in "
            "update(batch, torch.tensor(value))"
        )
    return (
        f"it keeps getting another {type(value).__name__}. Pass data as tensors that need no "
        "gradient, in tuples, lists, dicts or dataclasses, and graph each model separately"
    )
