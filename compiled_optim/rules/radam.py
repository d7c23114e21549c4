"""RAdam (Liu et al., arXiv:1908.03265)."""

import torch
from torch import Tensor

from .common import moments, weight_and_gradient
from .step import Step


def radam(x: Step) -> Tensor:
    (beta1, beta2), t = x.hyper("betas"), x.count()
    p, g = weight_and_gradient(x)
    m, v = moments(x, g)

    limit = 2 / (1 - beta2) - 1
    rho = limit - 2 * t * beta2**t / (1 - beta2**t)
    rectifier = (rho - 4) * (rho - 2) * limit / ((limit - 4) * (limit - 2) * rho)
    adapts = rho > 5

    scale = torch.where(adapts, rectifier * (1 - beta2**t), 1.0).sqrt()
    rate = x.hyper("lr") * scale / (1 - beta1**t)
    return p - rate * m / torch.where(adapts, v.sqrt() + x.hyper("eps"), 1.0)
