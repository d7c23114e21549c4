"""State in 8 bits: `value = scale·(code/126)⁴`, with the code's sign and a scale for each block.

The fourth power spans eight decades, so the root of a second moment spans four, and its steps are
3% at the top. Nothing but zero becomes zero, so no first moment is ever divided by `eps` alone.
The code ±127 stands for whatever is not finite. The functions take real tensors and symbolic ones.
"""

import math

import torch
from torch import Tensor

from .precision import MAGNITUDE, bits_of, finite_mask

_TOP = 126.0
# The distance between neighbouring values at the top of a block, as a share of them.
RESOLUTION = 4 / _TOP
_BITS_OF = {1: 0x3F800000, _TOP + 1: 0x42FE0000}
_SMALLEST_SCALE = torch.finfo(torch.float32).smallest_normal
# In float32, the fourth power of this times 126 is finite, and times 127 is not.
_BRINK = 2.0**32 / 126.5


def keys(name: str) -> tuple[str, str]:
    """Codes do not go under the state's own name, where another optimizer would take them as it."""
    return f"{name}_codes", f"{name}_scale"


def constant(value: float) -> tuple[float, float]:
    """The code and the scale of a block in which all elements are `value`."""
    return math.copysign(_TOP, value) if value else 0.0, abs(value)


def magnitude(value: Tensor) -> Tensor:
    """A block's scale is the largest of these. An inf or NaN has a code of its own instead."""
    size = bits_of(value) & MAGNITUDE
    return (size & finite_mask(size)).view(torch.float32)


def encode(value: Tensor, scale: Tensor, noise: Tensor | float) -> Tensor:
    """Floats that truncate to the codes. `noise` is uniform below 1, or 0.5 for the nearest."""
    bits = bits_of(value)
    size = bits & MAGNITUDE
    # A clamp would branch on NaN, and so keep the division inside a CPU's loop.
    root = (size.view(torch.float32) * (1 / (scale + _SMALLEST_SCALE))).sqrt().sqrt()
    # Rounding may carry a block's largest value past the top, where only inf and NaN belong.
    most = _BITS_OF[_TOP + 1] + finite_mask(size)
    least = size.clamp(max=1) * _BITS_OF[1]
    code = torch.minimum(torch.maximum(bits_of(root * _TOP + noise) & MAGNITUDE, least), most)
    return (code | (bits ^ size)).view(torch.float32)


def decode(code: Tensor, scale: Tensor) -> Tensor:
    """From integer codes. ±127 overflows to ±inf, which is faster than asking for it."""
    root = code.float() * _BRINK
    power = (root * root) * (root * root.abs()) * 2.0**-126
    return power * (scale * (2.0**126 / (_TOP * _BRINK) ** 4))
