"""Takes nested arguments and results apart, and puts them together again.

torch's pytrees alone would take longer than all the rest of a replay, and know no dataclasses.
"""

from collections.abc import Iterable, Iterator
from dataclasses import fields, is_dataclass
from itertools import islice
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from .._torch import private

# None for a leaf, or a container's class, its keys, and the structures of its items.
Structure = tuple[type | None, Any, list[Any]] | None


def flatten(nest: Any) -> tuple[list[Any], Structure]:
    leaves: list[Any] = []
    return leaves, _take_apart([nest], leaves)[0]


def unflatten(leaves: Iterable[Any], structure: Structure) -> Any:
    return _put_together(iter(leaves), structure)


def _take_apart(items: Iterable[Any], leaves: list[Any]) -> list[Structure]:
    structures: list[Structure] = []
    for item in items:
        kind = type(item)
        if kind is Tensor:
            leaves.append(item)
            structures.append(None)
        elif kind is tuple or kind is list:
            structures.append((kind, None, _take_apart(item, leaves)))
        elif kind is dict:
            structures.append((kind, [*item], _take_apart(item.values(), leaves)))
        else:
            structures.append(_take_apart_other(item, leaves))
    return structures


def _take_apart_other(item: Any, leaves: list[Any]) -> Structure:
    if not isinstance(item, int | float | str | Tensor | nn.Module | None):
        parts, spec = private.tree_flatten(item, lambda part: part is not item)
        if not spec.is_leaf():
            return None, spec, _take_apart(parts, leaves)
        if is_dataclass(type(item)):
            named = {each.name: getattr(item, each.name) for each in fields(item)}
            named |= getattr(item, "__dict__", {})
            # One that holds a model is a trainer, not data, and must not be copied.
            if not any(isinstance(part, nn.Module | Optimizer) for part in named.values()):
                return type(item), [*named], _take_apart(named.values(), leaves)
    leaves.append(item)
    return None


def _put_together(leaves: Iterator[Any], structure: Structure) -> Any:
    if structure is None:
        return next(leaves)
    kind, keys, inner = structure
    items = (
        [_put_together(leaves, x) for x in inner] if any(inner) else [*islice(leaves, len(inner))]
    )
    if keys is None:
        return tuple(items) if kind is tuple else items
    if kind is None:
        return private.tree_unflatten(items, keys)
    if kind is dict:
        return dict(zip(keys, items, strict=True))
    record: Any = object.__new__(kind)
    for name, item in zip(keys, items, strict=True):
        object.__setattr__(record, name, item)
    return record
