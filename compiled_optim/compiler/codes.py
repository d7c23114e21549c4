"""State in 8 bits: `value = ±2^scale·(code/126)^power`, with one byte of scale for each block.

The fourth power spans eight decades, and its steps are 3% at the top. A square gets the eighth, so
that its root spans as many. The code ±127 stands for whatever is not finite. The functions take
real tensors and symbolic ones.
"""

import struct
from typing import NamedTuple

import torch
from torch import Tensor

from . import blocks
from .precision import MAGNITUDE, bits_of, finite_mask

POWERS = (4, 8)
_TOP = 126
# Under these scales no code's fourth power is subnormal, and a scale's inverse never is.
_SCALES = (-90, 126)
# In float32, the fourth power of this times 126 is finite, and times 127 is not.
_BRINK = 2.0**32 / 126.5


class Coding(NamedTuple):
    # One of `states.BLOCKS`.
    block: str
    power: int
    # The least code of anything but zero. What may be a divisor must not be rounded to nothing.
    least: int = 1

    @property
    def resolution(self) -> float:
        """The distance between neighbouring values at the top of a block, as a share of them."""
        return self.power / _TOP


def keys(name: str, power: int) -> tuple[str, str]:
    """Codes do not go under the state's own name, where another optimizer would take them as it."""
    return f"{name}_codes", f"{name}_scale_pow{power}"


def constant(value: float, coding: Coding) -> tuple[int, int]:
    """The code and the scale of a block in which all elements are `value`."""
    whole = torch.tensor(value, dtype=torch.float32, device="cpu")
    scale = scale_for(magnitude(whole))
    return (int(encode(whole, inverse(scale), 0.5, coding)), int(scale)) if value else (0, 0)


def magnitude(value: Tensor) -> Tensor:
    """An inf or NaN has a code of its own, and counts as 0."""
    size = bits_of(value) & MAGNITUDE
    return (size & finite_mask(size)).view(torch.float32)


def scale_for(largest: Tensor) -> Tensor:
    """The least exponent that covers a magnitude.

    A block whose values stay keeps its scale, even if decoding has raised one by a few bits.
    """
    return (((bits_of(largest) + (2**23 - 33)) >> 23) - 127).clamp(*_SCALES)


def factor(scale: Tensor, power: int) -> Tensor:
    """What `decode` takes of a block."""
    return _power_of_two(scale.int()) * (2.0**126 / (_TOP * _BRINK) ** 4) ** (power // 4)


def inverse(scale: Tensor) -> Tensor:
    """What `encode` takes of a block."""
    return _power_of_two(-scale)


def encode(value: Tensor, inverse: Tensor, noise: Tensor | float, coding: Coding) -> Tensor:
    """Floats that truncate to the codes. `noise` is uniform below 1, or 0.5 for the nearest."""
    bits = bits_of(value)
    size = bits & MAGNITUDE
    root = blocks.root(size.view(torch.float32) * inverse, coding.power)
    # Rounding may carry a block's largest value past the top, where only inf and NaN belong.
    most = _bits(_TOP + 1) + finite_mask(size)
    code = torch.minimum(bits_of(root * _TOP + noise) & MAGNITUDE, most)
    if coding.least:
        code = torch.maximum(code, size.clamp(max=1) * _bits(coding.least))
    return (code | (bits ^ size)).view(torch.float32)


def decode(code: Tensor, factor: Tensor, power: int) -> Tensor:
    """From integer codes. ±127 overflows to ±inf, which is faster than asking for it."""
    root = code.float() * _BRINK
    share = (root * root) * (root * root.abs()) * 2.0**-126
    return (share * share.abs() if power == 8 else share) * factor


def _power_of_two(exponent: Tensor) -> Tensor:
    return ((exponent + 127) << 23).view(torch.float32)


def _bits(number: int) -> int:
    return int(struct.unpack("i", struct.pack("f", number))[0])
