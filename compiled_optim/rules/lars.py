"""LARS (You et al., arXiv:1708.03888); with `clip`, the LARC of NVIDIA apex."""

import torch
from torch import Tensor

from .step import FullStep


def lars(x: FullStep, *, trust_coef: Tensor, eps: Tensor, clip: bool) -> Tensor:
    """Return the gradient that the wrapped rule steps on."""
    if not x.option("lars", True):
        return x.grad

    decay = none = torch.zeros_like(eps)
    if x.has("weight_decay"):
        decay = x.hyper("weight_decay")
        x.replace_hyper("weight_decay", none)

    weight_norm, grad_norm = x.norm(x.weight), x.norm(x.grad)
    a = trust_coef * weight_norm / (grad_norm + decay * weight_norm + eps)
    if clip:
        lr = x.hyper("lr")
        a = torch.where(lr == 0, 1.0, (a / lr).clamp(max=1))

    untouched = (weight_norm == 0) | (grad_norm == 0)
    a, decay = torch.where(untouched, 1.0, a), torch.where(untouched, 0.0, decay)
    return a * (x.grad + decay * x.weight)
