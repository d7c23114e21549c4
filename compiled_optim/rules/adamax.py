"""Adamax (Kingma and Ba, arXiv:1412.6980, section 7.1)."""

import torch
from torch import Tensor

from .common import average, weight_and_gradient
from .step import Step


def adamax(x: Step) -> Tensor:
    (beta1, beta2), t = x.hyper("betas"), x.count()
    p, g = weight_and_gradient(x)

    m = average(x.state("exp_avg"), g, beta1)
    u = torch.maximum(beta2 * x.state("exp_inf"), g.abs() + x.hyper("eps"))
    x.store(exp_avg=m, exp_inf=u)
    return p - x.hyper("lr") / (1 - beta1**t) * m / u
