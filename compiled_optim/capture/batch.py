"""The leaves of a batch: their form, their device, and their microbatches."""

import functools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from .._torch import private


def flatten(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], Any, str]:
    """The leaves, the structure that holds them, and its text."""
    if not kwargs and all(type(arg) is Tensor for arg in args):  # a walk is a sixth of a call
        return list(args), *_flat_structure(len(args))
    leaves, structure = private.tree_flatten((args, kwargs))
    return leaves, structure, str(structure)


@functools.cache
def _flat_structure(count: int) -> tuple[Any, str]:
    _, structure = private.tree_flatten(((0,) * count, {}))
    return structure, str(structure)


def split(leaves: list[Any], count: int) -> list[tuple[float, list[Any]]]:
    """The parts of the batch that are not empty, each with its share of the examples."""
    if count == 1:
        return [(1, leaves)]
    batched = [isinstance(leaf, Tensor) and leaf.ndim > 0 for leaf in leaves]
    sizes = {len(leaf) for leaf, is_batched in zip(leaves, batched, strict=True) if is_batched}
    if len(sizes) != 1:
        raise ValueError(f"accumulate needs tensors with one first dimension, not {sorted(sizes)}")
    if not (size := sizes.pop()):
        raise ValueError("accumulate cannot split an empty batch")
    parts = []
    for index in range(count):
        start, end = size * index // count, size * (index + 1) // count
        if end > start:
            part = [x[start:end] if cut else x for x, cut in zip(leaves, batched, strict=True)]
            parts.append(((end - start) / size, part))
    return parts


def on(device: torch.device, leaf: Any, copy: bool = False) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    return leaf.detach().to(device, copy=copy, non_blocking=device.type == "cuda")


def signature(leaf: Any) -> Hashable:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype
    if leaf is None or isinstance(leaf, bool | int | float | str | torch.dtype):
        return repr(leaf)
    raise TypeError(
        f"a graph cannot follow a {type(leaf).__name__} in the batch: pass tensors, numbers and "
        "strings, in plain lists, tuples and dicts"
    )
