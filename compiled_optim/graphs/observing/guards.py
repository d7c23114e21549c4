"""Tells, before each call, whether every Python value that a graph has frozen is still the same."""

import gc
from collections import defaultdict
from collections.abc import Iterable
from itertools import repeat
from operator import is_
from typing import Any

from compiled_optim.engine.storage import tracker
from compiled_optim.graphs.watching import places
from compiled_optim.graphs.watching.places import (
    CLASS_ENTRY,
    CONTENTS,
    ENTRY,
    FIELD,
    MISSING,
    TYPE,
    Place,
)


class Guards:
    """The places that a call has read, each of which must still have the value that it had then.

    Most lie in dicts that never change, so one native digest of those dicts confirms them all. The
    others are volatile, and are compared one by one at every call.
    """

    def __init__(self, found: Iterable[Place]) -> None:
        self._all = list(found)
        self._by_container: defaultdict[int, list[Place]] = defaultdict(list)
        self._containers: list[Any] = []
        self._volatile: list[Place] = []
        for place in self._all:
            if (container := _container_of(place)) is None:
                self._volatile.append(place)
                continue
            if id(container) not in self._by_container:
                self._containers.append(container)
            self._by_container[id(container)].append(place)
        # The digest of all containers together, and that of each.
        self._digest: int | None = None
        self._digests: list[int] = []
        # The place that has failed last, which is the most likely to fail next.
        self._suspect: Place | None = None
        self._arrange()

    def hold(self) -> bool:
        if self._suspect is not None and not self._suspect.holds():
            return False
        native = tracker.library
        is_unchanged = native is not None and native.identities(self._containers) == self._digest
        self._suspect = self._always.changed()
        if self._suspect is None and not is_unchanged:
            self._suspect = self._rarely.changed()
            if self._suspect is None and native is not None:
                self._find_volatile(native)
        return self._suspect is None

    def changed(self) -> list[Place]:
        return [place for place in self._all if not place.holds()]

    def _find_volatile(self, native: Any) -> None:
        """Some container has changed, but not in our places. Those are volatile from now on."""
        digests = [native.identities([container]) for container in self._containers]
        stats = zip(self._containers, digests, self._digests or digests, strict=True)
        stable_containers = []
        stable_digests = []
        for container, now, before in stats:
            own = self._by_container[id(container)]
            # A digest of addresses is only sure of objects that we keep alive.
            if now == before and all(map(_is_identical, own)):
                stable_containers.append(container)
                stable_digests.append(now)
            else:
                self._volatile += own
        self._containers = stable_containers
        self._digests = stable_digests
        self._digest = native.identities(self._containers)
        self._arrange()

    def _arrange(self) -> None:
        stable = (self._by_container[id(container)] for container in self._containers)
        self._always = _PlaceBatch(self._volatile)
        self._rarely = _PlaceBatch([place for own in stable for place in own])


class _PlaceBatch:
    """Places, laid out so that no loop in Python is needed to read the usual kinds."""

    def __init__(self, found: list[Place]) -> None:
        self._entries = [p for p in found if p.kind is ENTRY or p.kind is CLASS_ENTRY]
        self._dicts = list(map(_container_of, self._entries))
        self._keys = [p.key for p in self._entries]
        self._values = [p.before for p in self._entries]
        self._typed = [place for place in found if place.kind is TYPE]
        self._objects = [p.owner for p in self._typed]
        self._types = [p.before for p in self._typed]
        self._fields = [place for place in found if place.kind is FIELD]
        self._others = [p for p in found if p.kind not in (ENTRY, CLASS_ENTRY, TYPE, FIELD)]

    def changed(self) -> Place | None:
        suspects = self._others
        now = map(dict.get, self._dicts, self._keys, repeat(MISSING))
        if not all(map(is_, now, self._values)):
            suspects = suspects + self._entries
        if not all(map(is_, map(type, self._objects), self._types)):
            suspects = suspects + self._typed
        try:
            for place in self._fields:
                if place.key.__get__(place.owner) is not place.before and not place.holds():
                    return place
        except (AttributeError, ValueError):  # one is empty
            suspects = suspects + self._fields
        for place in suspects:
            if not place.holds():
                return place
        return None


def _container_of(place: Place) -> Any:
    """The dict or list whose digest changes if the place does."""
    if place.kind is CLASS_ENTRY:
        return gc.get_referents(vars(type)["__dict__"].__get__(place.owner))[0]
    is_in_dict = places.is_a(place.owner, dict) and place.kind is not TYPE
    is_whole_list = place.kind is CONTENTS and places.is_a(place.owner, list)
    return place.owner if is_in_dict or is_whole_list else None


def _is_identical(place: Place) -> bool:
    """Whether the place holds the very objects that it held, and not just equal ones."""
    now = place.get()
    before = place.before
    if place.kind is not CONTENTS:
        return now is before or place.kind in (places.LENGTH, places.IS_FILLED)
    if type(now) is dict:
        return all(map(is_, now.values(), before.values()))
    return all(map(is_, now, before))
