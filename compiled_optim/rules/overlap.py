"""OverlapSGD and Adalite, from euclaise/SlimTrainer, after LOMO (Lv et al., arXiv:2306.09782)."""

import torch
from torch import Tensor

from .common import average, decayed
from .step import FullStep


def overlap_sgd(x: FullStep) -> Tensor:
    return _descend(x, x.grad.sign() if x.option("sign") else x.grad)


def adalite(x: FullStep) -> Tensor:
    p, g = x.weight, x.grad
    if x.option("centralize"):
        size = x.size("slice")
        g = g - x.sum(g, "slice") * torch.where(size > 1, 1 / size, 0.0)

    beta = 1 - x.count("steps_taken", per="optimizer") ** -x.hyper("beta_decay")
    is_matrix = x.ndim == 2
    v = x.state("exp_avg_sq", per="column" if is_matrix else "element")
    s = average(v, g * g, beta) + x.hyper("eps")
    x.store(exp_avg_sq=x.mean(s, "column") if is_matrix else s)

    scale = torch.ones_like(beta)
    if x.option("use_rms"):
        scale = 1 / x.mean(g * g / s).sqrt().clamp(min=1)

    weight_norm, grad_norm = x.norm(p), x.norm(g)
    untouched = (weight_norm == 0) | (grad_norm == 0)
    scale = torch.where(untouched, scale, scale * weight_norm / grad_norm)
    pull = torch.where(untouched, 0.0, x.hyper("Lambda") * (1 - 1 / weight_norm))
    u = scale * g / s.sqrt() + pull * p

    if x.option("use_momentum"):
        u = average(x.state("exp_avg"), u, x.hyper("momentum_beta"))
        x.store(exp_avg=u)
    return _descend(x, u)


def _descend(x: FullStep, u: Tensor) -> Tensor:
    return x.weight - x.awaited("lr") * decayed(u, x.weight, x.hyper("decay"))
