"""Adam (Kingma and Ba, arXiv:1412.6980) and AdamW (Loshchilov and Hutter, arXiv:1711.05101)."""

import torch
from torch import Tensor

from .common import cautious, moments, weight_and_gradient, where_decay_acts
from .step import Step


def adam(x: Step) -> Tensor:
    lr, (beta1, beta2), t = x.hyper("lr"), x.hyper("betas"), x.count()
    p, g = weight_and_gradient(x)

    m, v = moments(x, g)
    m = cautious(x, m, g)
    if x.option("cautious_decay"):
        p = x.weight * (1 - where_decay_acts(x, lr * x.hyper("weight_decay"), m))
    if x.option("amsgrad"):
        v = torch.maximum(x.state("max_exp_avg_sq"), v)
        x.store(max_exp_avg_sq=v)

    # √(v/(1−β₂ᵗ)) + eps, multiplied through by the root, so that no element is scaled by it.
    root = (1 - beta2**t).sqrt()
    return p - lr * root / (1 - beta1**t) * m / (v.sqrt() + x.hyper("eps") * root)
