"""ADOPT (Taniguchi et al., arXiv:2411.02853): normalise by the old square, and then average."""

import torch
from torch import Tensor

from .common import average, cautious, decay_rate, decayed, descent_gradient
from .step import Step


def adopt(x: Step) -> Tensor:
    lr, (beta1, beta2), t = x.hyper("lr"), x.hyper("betas"), x.count()
    p, g, decay = x.weight, descent_gradient(x), x.hyper("weight_decay")
    if x.option("decoupled"):
        p = p * (1 - decay_rate(x) * decay)
    else:
        g = decayed(g, p, decay)

    v = x.state("exp_avg_sq")
    u = g / torch.maximum(v.sqrt(), x.hyper("eps"))
    if x.option("clip_exp") is not None:
        limit = (t - 1) ** x.hyper("clip_exp")
        u = u.clamp(-limit, limit)

    # The first update only measures the square.
    is_first = t == 1
    m = torch.where(is_first, 0.0, average(x.state("exp_avg"), u, beta1))
    x.store(exp_avg=m, exp_avg_sq=average(v, g * g, torch.where(is_first, 0.0, beta2)))
    return torch.where(is_first, x.weight, p - lr * cautious(x, m, g))
