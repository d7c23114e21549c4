"""What a call leaves behind in Python: its result, and the values that it stores."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from types import ModuleType
from typing import Any

from torch import Tensor

from . import inputs, templates
from .templates import Constant, Layer, Mutable, OldView, Output, Parts, Reference, Template, Tuple
from .watching import places
from .watching.log import Log
from .watching.places import CONTENTS, Kind, Place, is_a


@dataclass(slots=True)
class _Store:
    kind: Kind
    # An argument's container is another one in each call.
    owner: Template
    key: Any
    name: str
    value: Any

    def place(self, parts: Parts) -> Place:
        return Place(self.kind, self.owner.build(parts), self.key, self.name, None)


class Outcome:
    """
    Args:
        given: The inputs of the call.
        was_made: Says whether the call has made an object.
        is_lasting: Says whether a tensor lies in memory that is the same in every call.
    """

    def __init__(
        self,
        result: Any,
        log: Log,
        given: Parts,
        was_made: Callable[[Any], bool],
        is_lasting: Callable[[Tensor], bool],
    ) -> None:
        describer = _Describer(given, was_made, is_lasting)
        self._stores: list[_Store] = []
        # Their values are the steps by which they go up.
        self._counters: list[_Store] = []
        self._appendings: list[_Store] = []
        for place in log.places():
            if place.is_written and place.kind.put is None:
                describer.causes.append(f"the function itself changes `{place.name}`")
            elif place.is_written:
                (self._counters if place.is_counter else self._stores).append(
                    describer.store(place)
                )
        for each in log.appendings.values():
            items = [describer.stored(item, each.name) for item in _last(each.owner, each.count)]
            self._appendings.append(
                _Store(CONTENTS, describer.owner(each.owner), None, each.name, items)
            )
        # How many of the outputs and the containers are stored, and not only returned.
        self.stored_outputs, self.stored_made = (
            len(describer.parts.outputs),
            len(describer.parts.made),
        )
        self._result = describer.result(result)
        # Those of the described call.
        self.parts = describer.parts
        self.causes, self.stores_inputs = describer.causes, describer.stores_inputs
        # The stores of an optimizer's numbers that come before its step.
        self._early: list[_Store] = []

    def set_early(self, is_early: Callable[[Any, Any], bool]) -> None:
        """`is_early` takes a dict and a key."""
        fixed = (store for store in self._stores if type(store.owner) is Constant)
        self._early = [each for each in fixed if is_early(each.owner.build(Parts()), each.key)]

    def can_count(self, parts: Parts) -> bool:
        counts = (each.kind.get(each.owner.build(parts), each.key) for each in self._counters)
        return not self._counters or all(type(count) is int for count in counts)

    def difference(self, result: Any, parts: Parts) -> str | None:
        """After a real call, what it has left that is not as described. This collects outputs."""
        for store in self._stores:
            if not store.value.match(store.place(parts).get(), parts):
                return f"it stores something else in `{store.name}` than before.\n"
        for store in self._appendings:
            items = _last(store.owner.build(parts), len(store.value))
            pairs = zip(store.value, items, strict=False)
            if len(items) < len(store.value) or not all(x.match(item, parts) for x, item in pairs):
                return f"it appends something else to `{store.name}` than before.\n"
        return (
            None
            if self._result.match(result, parts)
            else "it returns something else than before.\n"
        )

    def apply(self, parts: Parts) -> Any:
        """Do what the call would, with the tensors in `parts`, and return its result."""
        for store in self._stores:
            store.kind.put(store.owner.build(parts), store.key, store.value.build(parts))  # type: ignore[misc]
        for store in self._appendings:
            owner = store.owner.build(parts)
            places.container_base(owner).extend(owner, [each.build(parts) for each in store.value])
        for store in self._counters:
            place = store.place(parts)
            place.put(place.get() + store.value)
        return self._result.build(parts)

    def copy_of_result(self, result: Any, parts: Parts) -> Any:
        """After a real call that was as described."""
        made = {*map(id, parts.made)}
        return detached(result, lambda value: id(value) in made)

    def written_places(self) -> list[Place]:
        """Those that lie in no input, each with its present value as `before`."""
        stores = (*self._stores, *self._appendings, *self._counters)
        found = [each.place(Parts()) for each in stores if type(each.owner) is Constant]
        for place in found:
            place.before = place.get()
        return found

    def swap(self, swaps: dict[int, Tensor], parts: Parts) -> None:
        """After a real call, replace tensors wherever it has stored them."""
        stored = [each.place(parts) for each in (*self._stores, *self._appendings)]
        owners = [place.owner for place in stored if place.kind is CONTENTS]
        single = [place for place in stored if place.kind is not CONTENTS]
        inputs.swap(swaps, [*owners, *parts.made], single)

    @property
    def sets_numbers(self) -> bool:
        return bool(self._early)

    @contextmanager
    def numbers_set(self, parts: Parts) -> Iterator[None]:
        """A block in which the optimizers have the numbers that the call would give them."""
        saved = []
        try:
            for store in self._early:
                if parts.outputs or not _needs_outputs(store.value):
                    saved.append((place := store.place(parts), place.get()))
                    place.put(store.value.build(parts))
            yield
        finally:
            for place, value in reversed(saved):
                place.put(value)


class _Describer:
    def __init__(
        self, given: Parts, was_made: Callable[[Any], bool], is_lasting: Callable[[Tensor], bool]
    ) -> None:
        self._was_made, self._is_lasting = was_made, is_lasting
        self.parts = Parts(given.tensors, given.owners)
        self.causes: list[str] = []
        self.stores_inputs = False
        self._known: dict[int, Template] = {
            id(item): Reference(listing, index)
            for listing in ("tensors", "owners")
            for index, item in enumerate(getattr(given, listing))
        }
        # The place that is being described, or None for the result.
        self._name: str | None = None

    def owner(self, owner: Any) -> Template:
        return self._known.get(id(owner)) or Constant(owner)

    def store(self, place: Place) -> _Store:
        now, self._name = place.get(), place.name
        if place.is_counter:
            value: Any = now - place.before
        else:
            value = self._layer(now) if place.kind is CONTENTS else self._describe(now)
        return _Store(place.kind, self.owner(place.owner), place.key, place.name, value)

    def stored(self, value: Any, name: str) -> Template:
        self._name = name
        return self._describe(value)

    def result(self, value: Any) -> Template:
        self._name = None
        return self._describe(value)

    def _describe(self, value: Any) -> Template:
        known = self._known.get(id(value))
        if is_a(value, Tensor):
            return self._tensor(value, known)
        if known is not None:
            return known
        if templates.is_event(value) and self._name is not None:
            return templates.AnyEvent(value)
        if is_a(value, tuple) and not places.is_plain(value):
            return Tuple(type(value), [*map(self._describe, tuple.__iter__(value))])
        # A module is made once, by its first import.
        if places.is_plain(value) or is_a(value, ModuleType) or not self._was_made(value):
            return Constant(value)
        if not templates.can_rebuild(value):
            what = "returns" if self._name is None else f"stores in `{self._name}`"
            self.causes.append(f"it {what} a new {type(value).__name__}, which no replay can make")
            return Constant(value)
        owners = templates.owners_in(value)
        for each in templates.listed(value, owners):
            self._known[id(each)] = Reference("made", len(self.parts.made))
            self.parts.made.append(each)
        layers = [self._layer(places.contents(owner)) for owner in owners]
        return Mutable(type(value), layers, "made", templates.setting_of(value))

    def _tensor(self, tensor: Tensor, known: Template | None) -> Template:
        """A result is always a copy."""
        if known is not None and (self._name is not None or known.listing == "outputs"):  # type: ignore[attr-defined]
            self.stores_inputs |= known.listing == "tensors"  # type: ignore[attr-defined]
            return known
        if self._name is not None and self._is_lasting(tensor):
            return OldView(tensor)
        self._known[id(tensor)] = Reference("outputs", len(self.parts.outputs))
        self.parts.outputs.append(tensor)
        return Output(len(self.parts.outputs) - 1)

    def _layer(self, contents: Any) -> Layer:
        if type(contents) is dict:
            return Layer([*contents], [*map(self._describe, contents.values())])
        return Layer(None, [*map(self._describe, contents)])


def _needs_outputs(template: Template) -> bool:
    if type(template) is Tuple:
        return any(map(_needs_outputs, template.items))
    return type(template) is Output or getattr(template, "listing", "") in ("outputs", "made")


def _last(container: Any, count: int) -> list[Any]:
    return [*islice(places.container_base(container).__reversed__(container), count)][::-1]


def taken_apart(value: Any, is_own: Callable[[Any], bool]) -> tuple[Template, list[Tensor]]:
    """A template that builds it again, and its tensors. `is_own` says which containers to open."""
    describer = _Describer(Parts(), is_own, lambda _: False)
    return describer.result(value), describer.parts.outputs


def detached(result: Any, is_own: Callable[[Any], bool]) -> Any:
    """The result with copies of its tensors."""
    template, tensors = taken_apart(result, is_own)
    return template.build(Parts(outputs=[tensor.detach().clone() for tensor in tensors]))
