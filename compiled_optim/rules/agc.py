"""Adaptive gradient clipping (Brock et al., arXiv:2102.06171)."""

from typing import Literal

import torch
from torch import Tensor

from .step import Step


def unit_of(ndim: int, units: str) -> Literal["slice", "column"]:
    return "slice" if units == "output" or ndim == 4 else "column"


def agc(x: Step, *, clipping: Tensor, eps: Tensor, units: str) -> Tensor:
    """Return the gradient that the wrapped rule steps on."""
    unit = unit_of(x.ndim, units)
    limit = clipping * torch.maximum(x.norm(x.weight, unit), eps)
    norm = x.norm(x.grad, unit)
    return x.grad * torch.where(norm > limit, limit / norm.clamp(min=1e-6), 1.0)
