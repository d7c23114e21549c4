"""Reads NumPy arrays without importing NumPy, and without running a subclass's code."""

from collections.abc import Callable
from typing import Any

from .places import bases_of, is_numpys

# A larger array is not compared at every call.
_MOST_BYTES = 2**16
# The attributes that do not depend on an array's elements.
LAYOUT_ATTRIBUTES = ("shape", "ndim", "size", "dtype", "nbytes")


def is_array(value: Any) -> bool:
    return any(is_numpys(base, "ndarray") for base in bases_of(type(value)))


def layout_of(array: Any) -> tuple[tuple[int, ...], int, str]:
    """Its shape, its size in bytes, and its dtype."""
    own = vars(_ndarray(array))
    return (
        own["shape"].__get__(array),
        own["nbytes"].__get__(array),
        own["dtype"].__get__(array).str,
    )


def reader_of_elements(array: Any) -> Callable[[Any], Any]:
    """The key of the derived place that stands for all of its elements."""
    _, nbytes, _ = layout_of(array)
    return _layout_and_bytes if nbytes <= _MOST_BYTES else too_large


def too_large(array: Any) -> None:
    """The key of a place that stands for the elements of an array that cannot be compared."""


def picks_one_number(array: Any, key: Any) -> bool:
    indices = key if type(key) is tuple else (key,)
    is_exact = type(array) is _ndarray(array) and array.dtype.kind in "biufc"
    return is_exact and len(indices) == array.ndim and all(type(each) is int for each in indices)


def _layout_and_bytes(array: Any) -> tuple[Any, ...]:
    return *layout_of(array), _ndarray(array).tobytes(array)


def _ndarray(array: Any) -> Any:
    return next(base for base in bases_of(type(array)) if is_numpys(base, "ndarray"))
