"""AdEMAMix (Pagliardini et al., arXiv:2409.03137): Adam with a second, much slower momentum."""

import torch
from torch import Tensor

from .common import average, decayed
from .step import Step


def ademamix(x: Step) -> Tensor:
    lr, (beta1, beta2, beta3), t = x.hyper("lr"), x.hyper("betas"), x.count()
    p, g, alpha = x.weight, x.grad, x.hyper("alpha")
    if x.option("alpha_warmup") is not None:
        alpha = alpha * _progress(t, x.hyper("alpha_warmup"))
    if x.option("beta3_warmup") is not None:
        tau = _progress(t, x.hyper("beta3_warmup"))
        half_life = (1 - tau) * _half_life(beta1) + tau * _half_life(beta3)
        beta3 = torch.where(tau < 1, (-1 / half_life).exp2(), beta3)

    m = average(x.state("exp_avg_fast"), g, beta1)
    z = average(x.state("exp_avg_slow"), g, beta3)
    v = average(x.state("exp_avg_sq"), g * g, beta2)
    x.store(exp_avg_fast=m, exp_avg_slow=z, exp_avg_sq=v)

    # As in Adam, multiplied through by the root.
    root = (1 - beta2**t).sqrt()
    u = (root / (1 - beta1**t) * m + root * alpha * z) / (v.sqrt() + x.hyper("eps") * root)
    return p - lr * decayed(u, p, x.hyper("weight_decay"))


def _progress(t: Tensor, warmup: Tensor) -> Tensor:
    return torch.where(t < warmup, t / warmup, 1.0)


def _half_life(beta: Tensor) -> Tensor:
    return -1 / (beta + 1e-8).log2()
