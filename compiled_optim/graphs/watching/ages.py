"""Tells the objects that a call makes from those that were there before it.

Python's collector lists every new container in its youngest generation, until it next runs.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Ages:
    def __init__(self) -> None:
        # Only ids: one that is used again can only be that of another new object.
        self._new: set[int] = set()
        self._old: dict[int, Any] = {}
        self._old_ids: set[int] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        witness: list[Any] = []
        _age_youngest()
        if any(each is witness for each in gc.get_objects(0)):
            raise RuntimeError("graphed needs a Python whose collector has generations")
        gc.callbacks.append(self._before_collection)
        try:
            yield
        finally:
            self._note_youngest()
            gc.callbacks.remove(self._before_collection)

    def is_new(self, value: Any) -> bool:
        """The collector does not list a dict of numbers or an array, so those pass for old."""
        key = id(value)
        if key in self._old:
            return False
        if key not in self._new and gc.is_tracked(value):
            self._note_youngest()
            _age_youngest()  # so that the next list is short
        if key in self._new:
            return True
        self._old[key] = value
        return False

    def was_made(self, value: Any) -> bool:
        """Whether the call, which has ended, made it."""
        return id(value) in self._new and not self.was_old(value)

    def was_old(self, value: Any) -> bool:
        return id(value) in self._old_ids

    def old_objects(self) -> list[Any]:
        return list(self._old.values())

    def mark_old(self, value: Any) -> None:
        """For what Python makes only on demand, such as an old object's `__dict__`."""
        self._old[id(value)] = value

    def was_seen_as_old(self, value: Any) -> bool:
        return id(value) in self._old

    def let_go(self) -> None:
        """Keep only ids of the old objects, so that any which nothing else holds is freed."""
        self._old_ids.update(self._old)
        self._old.clear()

    def _before_collection(self, phase: str, _: Any) -> None:
        if phase == "start":
            self._note_youngest()

    def _note_youngest(self) -> None:
        self._new.update(map(id, gc.get_objects(0)))


def _age_youngest() -> None:
    """Empty the youngest generation. This happens thousands of times, so no callback is told."""
    callbacks = list(gc.callbacks)
    gc.callbacks.clear()
    try:
        gc.collect(0)
    finally:
        gc.callbacks[:0] = callbacks
