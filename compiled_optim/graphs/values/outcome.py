"""What a call leaves behind in Python: its result, and the values that it stores."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from types import ModuleType
from typing import Any

from torch import Tensor

from compiled_optim.graphs.watching import places
from compiled_optim.graphs.watching.log import AccessLog
from compiled_optim.graphs.watching.places import CONTENTS, Kind, Place, is_a

from . import swapping, templates
from .templates import Constant, Layer, Mutable, OldView, Output, Parts, Reference, Template, Tuple


@dataclass(slots=True)
class _Store:
    """One write that each replay repeats."""

    kind: Kind
    # An argument's container is another one in each call.
    owner: Template
    key: Any
    name: str
    value: Any

    def place(self, parts: Parts) -> Place:
        return Place(self.kind, self.owner.build(parts), self.key, self.name, None)


class Outcome:
    """Templates of all that a call stores and returns, from which a replay does the same.

    Args:
        result: What the call has returned.
        log: What it has read and written.
        input_parts: Its inputs.
        was_made: Says whether the call has made an object.
        is_lasting: Says whether a tensor lies in memory that is the same in every call.
    """

    def __init__(
        self,
        result: Any,
        log: AccessLog,
        input_parts: Parts,
        was_made: Callable[[Any], bool],
        is_lasting: Callable[[Tensor], bool],
    ) -> None:
        describer = _OutcomeDescriber(input_parts, was_made, is_lasting)
        self._stores: list[_Store] = []
        # Their values are the steps by which they go up.
        self._counters: list[_Store] = []
        self._appendings: list[_Store] = []
        for place in log.places():
            if not place.is_written:
                continue
            if place.kind.put is None:
                describer.fallback_reasons.append(f"the function itself changes `{place.name}`")
            elif place.is_counter:
                self._counters.append(describer.store(place))
            else:
                self._stores.append(describer.store(place))
        for each in log.appendings.values():
            items = [describer.stored(item, each.name) for item in _last(each.owner, each.count)]
            self._appendings.append(
                _Store(CONTENTS, describer.owner(each.owner), None, each.name, items)
            )
        # How many of the outputs and the containers are stored, and not only returned.
        self._stored_outputs = len(describer.parts.outputs)
        self._stored_made = len(describer.parts.made)
        self._result = describer.result(result)
        # Those of the described call.
        self.parts = describer.parts
        self.fallback_reasons = describer.fallback_reasons
        self.stores_inputs = describer.stores_inputs
        # The stores of an optimizer's numbers that come before its step.
        self._early: list[_Store] = []

    def drop_result_parts(self) -> None:
        """Let go of the tensors and the containers that the described call has only returned."""
        del self.parts.outputs[self._stored_outputs :]
        del self.parts.made[self._stored_made :]

    def set_early(self, is_early: Callable[[Any, Any], bool]) -> None:
        """Find the stores that come before an optimizer's step. `is_early` takes a dict and key."""
        fixed = (store for store in self._stores if type(store.owner) is Constant)
        self._early = [each for each in fixed if is_early(each.owner.build(Parts()), each.key)]

    def can_count(self, parts: Parts) -> bool:
        """Whether every place to which the call adds a constant still holds an integer."""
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
        if not self._result.match(result, parts):
            return "it returns something else than before.\n"
        return None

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
        """The result of a real call that was as described, with copies of its tensors."""
        made = set(map(id, parts.made))
        return detached(result, lambda value: id(value) in made)

    def written_places(self) -> list[Place]:
        """The places that it writes outside its inputs, each with its present value as `before`."""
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
        swapping.swap(swaps, [*owners, *parts.made], single)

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
                    place = store.place(parts)
                    saved.append((place, place.get()))
                    place.put(store.value.build(parts))
            yield
        finally:
            for place, value in reversed(saved):
                place.put(value)


class _OutcomeDescriber:
    """Makes templates of stored and returned values, and collects their tensors and containers."""

    def __init__(
        self,
        input_parts: Parts,
        was_made: Callable[[Any], bool],
        is_lasting: Callable[[Tensor], bool],
    ) -> None:
        self._was_made = was_made
        self._is_lasting = is_lasting
        self.parts = Parts(input_parts.tensors, input_parts.owners)
        self.fallback_reasons: list[str] = []
        self.stores_inputs = False
        self._known: dict[int, Reference] = {
            id(item): Reference(listing, index)
            for listing in ("tensors", "owners")
            for index, item in enumerate(getattr(input_parts, listing))
        }
        # The place that is being described, or None for the result.
        self._name: str | None = None

    def owner(self, owner: Any) -> Template:
        return self._known.get(id(owner)) or Constant(owner)

    def store(self, place: Place) -> _Store:
        now = place.get()
        self._name = place.name
        if place.is_counter:
            value: Any = now - place.before
        elif place.kind is CONTENTS:
            value = self._layer(now)
        else:
            value = self._describe(now)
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
            return Tuple(type(value), list(map(self._describe, tuple.__iter__(value))))
        # A module is made once, by its first import.
        if places.is_plain(value) or is_a(value, ModuleType) or not self._was_made(value):
            return Constant(value)
        if not templates.can_rebuild(value):
            what = "returns" if self._name is None else f"stores in `{self._name}`"
            self.fallback_reasons.append(
                f"it {what} a new {type(value).__name__}, which no replay can make"
            )
            return Constant(value)
        owners = templates.owners_in(value)
        for each in templates.listed(value, owners):
            self._known[id(each)] = Reference("made", len(self.parts.made))
            self.parts.made.append(each)
        layers = [self._layer(places.contents(owner)) for owner in owners]
        return Mutable(type(value), layers, "made", templates.setting_of(value))

    def _tensor(self, tensor: Tensor, known: Reference | None) -> Template:
        """A stored tensor may be an input or an old one. A returned one is always a copy."""
        is_stored = self._name is not None
        if known is not None and (is_stored or known.listing == "outputs"):
            self.stores_inputs |= known.listing == "tensors"
            return known
        if is_stored and self._is_lasting(tensor):
            return OldView(tensor)
        self._known[id(tensor)] = Reference("outputs", len(self.parts.outputs))
        self.parts.outputs.append(tensor)
        return Output(len(self.parts.outputs) - 1)

    def _layer(self, contents: Any) -> Layer:
        if type(contents) is dict:
            return Layer(list(contents), list(map(self._describe, contents.values())))
        return Layer(None, list(map(self._describe, contents)))


def _needs_outputs(template: Template) -> bool:
    if type(template) is Tuple:
        return any(map(_needs_outputs, template.items))
    return type(template) is Output or getattr(template, "listing", "") in ("outputs", "made")


def _last(container: Any, count: int) -> list[Any]:
    """The last `count` items of a list or a deque."""
    backwards = places.container_base(container).__reversed__(container)
    return list(islice(backwards, count))[::-1]


def taken_apart(value: Any, is_own: Callable[[Any], bool]) -> tuple[Template, list[Tensor]]:
    """A template that builds it again, and its tensors. `is_own` says which containers to open."""
    describer = _OutcomeDescriber(Parts(), is_own, lambda _: False)
    return describer.result(value), describer.parts.outputs


def detached(result: Any, is_own: Callable[[Any], bool]) -> Any:
    """The result with copies of its tensors."""
    template, tensors = taken_apart(result, is_own)
    return template.build(Parts(outputs=[tensor.detach().clone() for tensor in tensors]))
