"""The list of the places that one call has read and written."""

import sys
from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any

from . import places
from .places import CONTENTS, ENTRY, FIELD, ITEM, MISSING, Kind, Place


@dataclass(slots=True, eq=False)
class Appending:
    """A list or deque that the call has appended to."""

    owner: Any
    name: str
    # Its length before, and the items that a full deque has since dropped.
    length: int
    dropped: list[Any]
    count: int = 0


class AccessLog:
    def __init__(self) -> None:
        # By the owner's id, and then by the kind and the key.
        self._places: dict[int, dict[tuple[int, Any], Place]] = {}
        self.appendings: dict[int, Appending] = {}
        # What the call does that no replay could, such as drawing from `random`. An ordered set.
        self.fallback_reasons: dict[str, None] = {}
        # True while `place += constant` loads its place.
        self.is_counting = False
        self._counting: Place | None = None

    def add_fallback_reason(self, reason: str) -> None:
        self.fallback_reasons[reason] = None

    def read(self, kind: Kind, owner: Any, key: Any, name: str) -> Any:
        """Note a read, and return the present value."""
        value = kind.get(owner, key)
        place = self._place(kind, owner, key, name, value)
        is_original = place.is_counter or not place.is_written
        if self.is_counting and type(value) is int and is_original:
            self._counting = place
        elif is_original:
            place.is_read = True
        return value

    def write(self, kind: Kind, owner: Any, key: Any, name: str) -> None:
        """Note a write that is about to happen."""
        place = self._place(kind, owner, key, name, kind.get(owner, key))
        place.is_written = True
        place.is_counter = place is self._counting
        if place.is_counter:
            self._counting = None

    def read_contents(self, owner: Any, name: str) -> None:
        if not self.has(CONTENTS, owner, None):
            self._place(CONTENTS, owner, None, name, self.contents_before(owner)).is_read = True

    def append(self, owner: Any, name: str) -> None:
        """Note an append that is about to happen."""
        length = places.LENGTH.get(owner, None)
        appending = self.appendings.setdefault(id(owner), Appending(owner, name, length, []))
        if places.is_a(owner, deque) and length == owner.maxlen:
            appending.dropped += islice(deque.__iter__(owner), 1)
        appending.count += 1

    def has(self, kind: Kind, owner: Any, key: Any) -> bool:
        return (id(kind), key) in self._places.get(id(owner), ())

    def places_of(self, owner: Any) -> Iterable[Place]:
        return self._places.get(id(owner), {}).values()

    def places(self) -> list[Place]:
        return [place for own in self._places.values() for place in own.values()]

    def contents_before(self, owner: Any) -> Any:
        """What `places.contents` would have given before the call."""
        own = self._places.get(id(owner), {})
        if whole := own.get((id(CONTENTS), None)):
            return whole.before
        items = places.contents(owner)
        if appending := self.appendings.get(id(owner)):
            items = [*appending.dropped, *items][: appending.length]
        for place in own.values():
            if place.kind is ENTRY and place.before is MISSING:
                items.pop(place.key, None)
            elif _is_item_of(place, items):
                items[place.key] = place.before
        return items

    def close(self) -> None:
        """Leave one description of each change, after the call."""
        for appending in list(self.appendings.values()):
            if self.places_of(appending.owner):  # it does more than append
                self.read_contents(appending.owner, appending.name)
                del self.appendings[id(appending.owner)]
        for key, own in self._places.items():
            whole = own.get((id(CONTENTS), None))
            if whole is not None:
                self._places[key] = {(id(CONTENTS), None): whole}
        for place in self.places():
            # Native code may have written it, or the store of a count may have gone elsewhere.
            place.is_read |= not place.is_written
            place.is_written |= not place.holds()
            if place.before is MISSING and place.holds():  # it was there only for a while
                place.is_read = True
                place.is_written = False
            place.is_counter &= not place.is_read and type(place.get()) is int

    def forget(self, owner: Any) -> None:
        self._places.pop(id(owner), None)
        self.appendings.pop(id(owner), None)

    def drop_temporaries(self, owners: Collection[int]) -> None:
        """Forget those of the owners with these ids that only this log keeps alive."""
        while unused := {key for key in owners if key in self._places and self._is_unused(key)}:
            for key in unused:
                del self._places[key]

    def _is_unused(self, key: int) -> bool:
        own = self._places[key].values()
        # Each of its places refers to it, and so does the argument of `getrefcount`.
        return sys.getrefcount(next(iter(own)).owner) <= len(own) + 1

    def _place(self, kind: Kind, owner: Any, key: Any, name: str, value: Any) -> Place:
        own = self._places.setdefault(id(owner), {})
        if (place := own.get((id(kind), key))) is None:
            place = own[id(kind), key] = Place(kind, owner, key, name, value)
        return place


def _is_item_of(place: Place, items: Any) -> bool:
    """Whether the place's old value belongs among these contents of its owner."""
    if place.kind is FIELD:
        return place.key in items
    if place.kind is ITEM:
        return place.is_written and -len(items) <= place.key < len(items)
    return place.kind is ENTRY
