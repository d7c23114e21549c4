"""The Python values that a function reads, which a graph of it would freeze."""

from collections.abc import Callable, Iterable
from itertools import compress, count, filterfalse
from operator import call, getitem, is_, is_not, setitem
from typing import Any, NamedTuple

from ..runtime import Contents
from .batch import is_plain

Getter = Callable[[Any, Any], Any]
MISSING = object()


class Place(NamedTuple):
    """Where a value is kept. `get(owner, key)` reads it, and `name` is as the user would write."""

    get: Getter
    owner: Any
    key: Any
    name: str
    value: Any

    def put(self, value: Any) -> None:
        (setitem if self.get is getitem else setattr)(self.owner, self.key, value)


class Reads:
    def __init__(self, places: Iterable[Place]) -> None:
        self.places = list(places)
        # Most are modules' settings, in dicts that never change. One native call confirms those.
        settled = [place for place in self.places if is_modules_own(place)]
        self._dicts = list({id(place.owner): place.owner for place in settled}.values())
        self._contents, self._settled = Contents(self._dicts), _Columns(settled)
        self._others = _Columns([*filterfalse(is_modules_own, self.places)])

    def hold(self) -> bool:
        """Whether every place has the value that it had."""
        return self._others.hold() and (self._contents.hold(self._dicts) or self._settled.hold())


class _Columns:
    """Places, laid out so that no loop in Python is needed to read them."""

    def __init__(self, places: list[Place]) -> None:
        columns = [*zip(*places, strict=True)] or [()] * len(Place._fields)
        self._where, self._values = columns[:3], columns[-1]

    def hold(self) -> bool:
        try:
            if all(map(is_, map(call, *self._where), self._values)):
                return True
            now = [*map(call, *self._where)]
        except Exception:
            return False
        others = compress(count(), map(is_not, now, self._values))
        return all(_is_same(now[index], self._values[index]) for index in others)


def changed_among(places: Iterable[Place]) -> list[Place]:
    return [p for p in places if not _is_same(read(p.get, p.owner, p.key), p.value)]


def is_modules_own(place: Place) -> bool:
    """Whether it is a setting of a library's module, or a module's `training`."""
    return place.get is getitem and type(place.owner) is dict and "training" in place.owner


def read(get: Getter, owner: Any, key: Any) -> Any:
    try:
        return get(owner, key)
    except Exception:  # whatever a lookup raises, the function will meet it too, if it gets there
        return MISSING


def is_constant(value: Any) -> bool:
    return is_plain(value) or (isinstance(value, tuple) and all(map(is_constant, value)))


def _is_same(new: Any, old: Any) -> bool:
    return new is old or (
        type(new) is type(old) and is_constant(new) and is_constant(old) and bool(new == old)
    )
