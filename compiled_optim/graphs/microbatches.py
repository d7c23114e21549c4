"""Splits a batch along its first dimension, however it is nested."""

from typing import Any

from .values.outcome import taken_apart
from .values.templates import Parts, is_data_container


def split(args: Any, kwargs: Any, count: int) -> list[tuple[float, Any, Any]]:
    """The parts that are not empty: each one's share of the examples, and its arguments."""
    template, tensors = taken_apart((args, kwargs), is_data_container)
    sizes = {len(tensor) for tensor in tensors if tensor.ndim > 0}
    if len(sizes) != 1:
        raise ValueError(f"accumulate needs tensors with one first dimension, not {sorted(sizes)}")
    size = sizes.pop()
    if size == 0:
        raise ValueError("accumulate cannot split an empty batch")
    parts: list[Any] = []
    for index in range(count):
        start = size * index // count
        end = size * (index + 1) // count
        if end > start:
            pieces = [tensor[start:end] if tensor.ndim > 0 else tensor for tensor in tensors]
            part_args, part_kwargs = template.build(Parts(outputs=pieces))
            parts.append(((end - start) / size, part_args, part_kwargs))
    return parts
