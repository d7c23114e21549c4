"""How float32 arithmetic is read from and written back to bf16 and fp16 tensors."""

import math

import torch
from torch import Tensor

PRECISIONS = ("native", "stochastic", "master", "master24")
STATE_BITS = (32, 16, 8)
# The count that moves on the noise of narrow state, of "master24" and of a rule's own draws.
ROUNDING_STEP = "rounding_step"
# What "master" and "master24" keep of a weight beside the parameter.
MASTER, CORRECTION = "master_weight", "weight_correction"
# The bits of a float32 but its sign, and those of its exponent.
MAGNITUDE, _EXPONENT = 0x7FFFFFFF, 0x7F800000


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def bits_of(value: Tensor) -> Tensor:
    """Those of positive floats order as their values, and compare faster in a CPU's vectors."""
    return value.float().view(torch.int32)


def finite_mask(size: Tensor) -> Tensor:
    """−1 where the bits of a magnitude are those of a finite float, and else 0."""
    return (size - _EXPONENT) >> 31


def read_master(master: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """The float32 weight, or the parameter wherever it is no longer that weight rounded.

    This starts the copy, and follows a user who loads or edits the parameter later.
    """
    info = torch.finfo(dtype)
    rounding_error = weight.abs().clamp(min=info.smallest_normal) * (info.eps / 2)
    return torch.where((master - weight).abs() <= rounding_error, master, weight)


def corrected(weight: Tensor, correction: Tensor, dtype: torch.dtype) -> Tensor:
    """The weight in 24 bits. Its correction counts 256ths of the gap between numbers of `dtype`.

    Whatever the correction, this rounds to `weight`, so a user's edit of the parameter holds.
    """
    share = correction.float() * 2**-8
    # Just below a power of two, the gap is half of that above it.
    return weight + share * _gap(weight + share * _gap(weight, dtype), dtype)


def with_correction(
    value: Tensor, dtype: torch.dtype, noise: Tensor | float
) -> tuple[Tensor, Tensor]:
    """The nearest weight and its correction. `noise` is uniform below 1, or 0.5 for the nearest."""
    gap = _gap(value, dtype)
    is_finite = value.abs() < torch.inf
    exact = torch.where(is_finite, value, 0.0) / gap * 256
    below = exact.floor()
    parts = below + (exact - below + noise).floor()
    whole = (parts * 2**-8 + 0.5).floor()
    return torch.where(is_finite, whole * gap, value), parts - 256 * whole


def round_at_random(value: Tensor, dtype: torch.dtype, noise: Tensor) -> Tensor:
    """Round up with the probability of the remainder, so that the mean is exact."""
    if dtype == torch.bfloat16:
        # The carry would take some NaNs round to zero. A CPU runs `isnan` one lane at a time.
        raised = torch.where(value == value, (bits_of(value) + noise).view(torch.float32), value)
        return (bits_of(raised) & -0x10000).view(torch.float32)
    gap = _gap(value, dtype)
    below = (value / gap).floor() * gap
    rounded = torch.where(noise * (gap * 2**-16) < value - below, below + gap, below)
    return torch.where(value.abs() < torch.inf, rounded, value)


def round_to_nearest(value: Tensor, dtype: torch.dtype) -> Tensor:
    """What a store makes of `value`. Inductor would drop a cast there and back."""
    if dtype == compute_dtype(dtype):
        return value
    gap = _gap(value, dtype)
    return torch.where(value.abs() < torch.inf, (value / gap).round() * gap, value)


def _gap(value: Tensor, dtype: torch.dtype) -> Tensor:
    """The distance between the numbers of `dtype` around `value`: finite, and not subnormal."""
    info = torch.finfo(dtype)
    least = 127 + int(math.log2(max(info.smallest_normal, 2.0**-100)))
    binade = (bits_of(value) & _EXPONENT).clamp(least << 23, 254 << 23)
    return binade.view(torch.float32) * info.eps
