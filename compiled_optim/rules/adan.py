"""Adan (Xie et al., arXiv:2208.06677): Nesterov's momentum from the gradient's differences."""

import torch
from torch import Tensor

from .common import average, cautious
from .step import FullStep


def adan(x: FullStep) -> Tensor:
    lr, (beta1, beta2, beta3), t = x.hyper("lr"), x.hyper("betas"), x.count(per="group")
    p, g, minus_last = x.weight, x.grad, x.state("neg_pre_grad")
    change = torch.where(x.is_fresh("neg_pre_grad") | (t == 1), 0.0, g + minus_last)
    ahead = g + beta2 * change

    m = average(x.state("exp_avg"), g, beta1)
    d = average(x.state("exp_avg_diff"), change, beta2)
    v = average(x.state("exp_avg_sq"), ahead * ahead, beta3)
    x.store(exp_avg=m, exp_avg_diff=d, exp_avg_sq=v, neg_pre_grad=-g)

    # As in Adam, multiplied through by the root.
    root = (1 - beta3**t).sqrt()
    mixed = root / (1 - beta1**t) * cautious(x, m, g) + root * beta2 / (1 - beta2**t) * d
    u = mixed / (v.sqrt() + x.hyper("eps") * root)
    decay = lr * x.hyper("weight_decay")
    return p * (1 - decay) - lr * u if x.option("no_prox") else (p - lr * u) * (1 / (1 + decay))
