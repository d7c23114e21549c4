"""State in 8 bits: `value = scale·(code/126)⁴`, with the code's sign and a scale for each block.

The fourth power spans eight decades, so the root of a second moment spans four, and its steps are
3% at the top. Nothing but zero becomes zero, so no first moment is ever divided by `eps` alone.
The functions take real tensors and symbolic ones.
"""

import math

import torch
from torch import Tensor

_TOP, _INFINITE, _NAN = 126.0, 127.0, -128.0
_SMALLEST_SCALE = torch.finfo(torch.float32).smallest_normal


def keys(name: str) -> tuple[str, str]:
    """Codes do not go under the state's own name, where another optimizer would take them as it."""
    return f"{name}_codes", f"{name}_scale"


def constant(value: float) -> tuple[float, float]:
    """The code and the scale of a block in which all elements are `value`."""
    return math.copysign(_TOP, value) if value else 0.0, abs(value)


def magnitude(value: Tensor) -> Tensor:
    """A block's scale is the largest of these. An inf or NaN has a code of its own instead."""
    size = value.abs()
    return torch.where(size < torch.inf, size, 0.0)


def encode(value: Tensor, scale: Tensor, noise: Tensor | float) -> Tensor:
    """Codes, as floats. `noise` is uniform below 1, or 0.5 to round to the nearest."""
    size = value.abs()
    root = (size * (1 / scale.clamp(min=_SMALLEST_SCALE))).sqrt().sqrt()
    code = (root * _TOP + noise).floor()
    code = torch.where(code < 1, 1.0, torch.where(code > _TOP, _TOP, code))
    code = torch.where(size < torch.inf, code, _INFINITE)
    unsigned = torch.where(value == 0, 0.0, torch.full_like(value, _NAN))
    return torch.where(value > 0, code, torch.where(value < 0, -code, unsigned))


def decode(code: Tensor, scale: Tensor) -> Tensor:
    """From codes as floats."""
    root = code * (1 / _TOP)
    unusual = torch.where(code == _NAN, torch.nan, code * torch.inf)
    return torch.where(code.abs() > _TOP, unusual, (root * root) * (root * root.abs()) * scale)
