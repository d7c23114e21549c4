"""Rules whose result replaces the gradient: what a script does to it between backward and step."""

import torch
from torch import Tensor

from .step import FullStep


def clipped(x: FullStep) -> Tensor:
    """torch.nn.utils.clip_grad_norm_ (Pascanu et al., arXiv:1211.5063), rounded where it rounds."""
    dtype = x.option("result_dtype")
    own = _rounded(x.sum(x.grad * x.grad).sqrt(), x.dtype)
    norm = _rounded(x.sum_over_tensors(own * own).sqrt(), dtype)
    x.set_next_input("result", norm)
    inverse = _rounded(1 / _rounded(norm + 1e-6, dtype), dtype)
    return x.grad * _rounded(x.step_input("max_norm") * inverse, dtype).clamp(max=1)


def unscaled(x: FullStep) -> Tensor:
    """GradScaler.unscale_. The result is 1 if any element was not finite, and else 0."""
    nonfinite = x.sum(torch.where(x.grad.abs() < torch.inf, torch.zeros_like(x.grad), 1.0))
    x.set_next_input("result", x.sum_over_tensors(nonfinite).clamp(max=1))
    return x.grad * x.step_input("inv_scale")


def divided(x: FullStep) -> Tensor:
    """What a fused step of torch's does to the gradient under GradScaler."""
    return x.grad / torch.where(x.step_input("found_inf") > 0, 1.0, x.step_input("scale"))


def zeroed(x: FullStep) -> Tensor:
    return torch.zeros_like(x.grad)


def _rounded(value: Tensor, dtype: torch.dtype) -> Tensor:
    """A positive number as a 16-bit tensor would hold it. Inductor drops a cast there and back."""
    if dtype.itemsize > 2:
        return value
    info = torch.finfo(dtype)
    gap = torch.exp2(value.clamp(info.smallest_normal, info.max).log2().floor()) * info.eps
    nearest = (value / gap).round() * gap
    return torch.where(nearest > info.max, torch.inf, nearest)
