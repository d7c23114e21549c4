"""Puts other tensors in the place of those in a caller's containers, and back again."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from compiled_optim.graphs.watching import places
from compiled_optim.graphs.watching.places import Place, is_a

from . import templates

# The replacement of each tensor, by that tensor's id.
Swaps = dict[int, Tensor]


def swap(swaps: Swaps, containers: Iterable[Any], single_places: Iterable[Place] = ()) -> None:
    """Replace the tensors in these containers and places."""
    if not swaps:
        return
    for container in containers:
        _swap_items(swaps, container)
    for place in single_places:
        old = place.get()
        new = swapped(swaps, old)
        if new is not old:
            place.put(new)


def swapped(swaps: Swaps, value: Any) -> Any:
    """The replacement of a value. A tuple cannot be changed, and so is made again."""
    if not is_a(value, tuple):
        return swaps.get(id(value), value)
    items = [swapped(swaps, item) for item in tuple.__iter__(value)]
    return value if _are_identical(items, value) else templates.rebuilt_tuple(type(value), items)


def _swap_items(swaps: Swaps, container: Any) -> None:
    contents = places.contents(container)
    is_dict = type(contents) is dict
    old = list(contents.values()) if is_dict else contents
    new = [swapped(swaps, item) for item in old]
    if not _are_identical(new, old):
        places.refill(container, None, dict(zip(contents, new, strict=True)) if is_dict else new)


def _are_identical(items: Iterable[Any], others: Iterable[Any]) -> bool:
    return all(one is other for one, other in zip(items, others, strict=True))
