"""The leaves of a batch: their form, their device, and their microbatches."""

from collections.abc import Hashable
from enum import Enum
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from .._torch import private

# Values that cannot change in place, and so are told apart by `==`.
PLAIN = (Number, str, bytes, type(None), Enum, range, torch.dtype, torch.device)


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


class Copies:
    """Dense copies of a call's tensors, on the device.

    Warm-up works on such copies too: at other strides, torch.compile would compile in the capture.
    """

    def __init__(self, device: torch.device, originals: list[Tensor]) -> None:
        with torch.inference_mode(False):
            self.tensors: list[Tensor] = [on(device, each, copy=True) for each in originals]
        self._versions = [*map(private.version_of, self.tensors)]
        self._changed: list[int] = []

    def aliases(self) -> list[Tensor]:
        """For a function, which may set their `requires_grad`."""
        return [tensor.detach() for tensor in self.tensors]

    def note_changes(self) -> None:
        now = map(private.version_of, self.tensors)
        self._changed = [at for at, version in enumerate(now) if version != self._versions[at]]

    def write_back(self, originals: list[Tensor]) -> None:
        """Give the caller what the function has changed in place."""
        for at in self._changed:
            originals[at].copy_(self.tensors[at])


def is_plain(value: Any) -> bool:
    return isinstance(value, PLAIN) or any(
        (base.__module__, base.__name__) == ("numpy", "generic") for base in type(value).__mro__
    )


def signature(leaf: Any) -> Hashable:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype
    if is_plain(leaf):
        return repr(leaf)
    raise TypeError(
        f"a graph cannot follow a {type(leaf).__name__} in the batch: pass tensors, numbers and "
        "strings, in plain lists, tuples and dicts"
    )
