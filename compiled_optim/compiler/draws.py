"""A rule's own random numbers. They are hashes, so no generator has to be advanced or saved.

The same formulas serve the symbolic tensors of a rule and the real ones of a matrix function.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from compiled_optim.rules.step import Noise

from .noise import key_of, random_bits
from .tracing import as_computed, is_symbol

# Turns random bits into numbers of a dtype.
Distribution = Callable[[Tensor, torch.dtype], Tensor]


def uniform(bits: Tensor, dtype: torch.dtype) -> Tensor:
    """From 0 up to 1, which is left out."""
    return _as_float(bits & 0xFFFFFF, dtype) * 2**-24


def normal(bits: Tensor, dtype: torch.dtype) -> Tensor:
    """Box and Muller's transform, with 20 of the bits for the radius and 12 for the angle."""
    fraction = (_as_float(bits & 0xFFFFF, dtype) + 0.5) * 2**-20
    angle = (_as_float(bits >> 20, dtype) + 0.5) * (math.pi * 2**-12)
    return (-2 * fraction.log()).sqrt() * _sine(angle)


def _sine(angle: Tensor) -> Tensor:
    """Within ±π/2. A kernel gets Taylor's series, which spares it the code for large angles."""
    if not is_symbol(angle):
        return angle.sin()
    square = angle * angle
    series = torch.ones_like(angle)
    for power in (11, 9, 7, 5, 3):
        series = 1 - square * series * (1 / (power * (power - 1)))
    return angle * series


def _as_float(whole: Tensor, dtype: torch.dtype) -> Tensor:
    return as_computed(whole.float(), dtype) if is_symbol(whole) else whole.to(dtype)


@dataclass(frozen=True)
class NoiseOperand:
    """What `x.noise()` returns. A matrix function gets a `BatchNoise` in its place."""

    key: Tensor


class BatchNoise(Noise):
    """`keys` has one for each member of the batch, whose noise thus depends on no other."""

    def __init__(self, keys: Tensor, dtype: torch.dtype) -> None:
        self._keys = keys.view(-1, 1)
        self._dtype = dtype
        self._draws = 0

    def uniform(self, *shape: int) -> Tensor:
        return self._draw(uniform, shape)

    def normal(self, *shape: int) -> Tensor:
        return self._draw(normal, shape)

    def _draw(self, distribution: Distribution, shape: tuple[int, ...]) -> Tensor:
        if not all(isinstance(size, int) and size >= 0 for size in shape):
            raise TypeError(f"noise takes the sizes of one member, as (rows, columns), not {shape}")
        self._draws += 1
        positions = torch.arange(math.prod(shape), dtype=torch.int32, device=self._keys.device)
        bits = random_bits(key_of(self._keys, self._draws), positions)
        return distribution(bits, self._dtype).view(len(self._keys), *shape)
