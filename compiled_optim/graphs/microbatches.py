"""Splits a batch along its first dimension, however it is nested."""

from typing import Any

from .outcome import taken_apart
from .templates import Parts, is_data_container


def split(args: Any, kwargs: Any, count: int) -> list[tuple[float, Any, Any]]:
    """The parts that are not empty: each one's share of the examples, and its arguments."""
    template, tensors = taken_apart((args, kwargs), is_data_container)
    sizes = {len(tensor) for tensor in tensors if tensor.ndim > 0}
    if len(sizes) != 1:
        raise ValueError(f"accumulate needs tensors with one first dimension, not {sorted(sizes)}")
    if not (size := sizes.pop()):
        raise ValueError("accumulate cannot split an empty batch")
    parts: list[Any] = []
    for index in range(count):
        start, end = size * index // count, size * (index + 1) // count
        if end > start:
            pieces = [tensor[start:end] if tensor.ndim > 0 else tensor for tensor in tensors]
            parts.append(((end - start) / size, *template.build(Parts(outputs=pieces))))
    return parts
