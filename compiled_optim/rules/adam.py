"""Adam (Kingma and Ba, arXiv:1412.6980) and AdamW (Loshchilov and Hutter, arXiv:1711.05101)."""

import torch
from torch import Tensor

from .common import average, decayed, descent_gradient
from .step import Step


def adam(x: Step) -> Tensor:
    lr, (beta1, beta2), decay = x.hyper("lr"), x.hyper("betas"), x.hyper("weight_decay")
    p, g, t = x.weight, descent_gradient(x), x.count()

    if x.option("decoupled_weight_decay"):
        p = p * (1 - lr * decay)
    else:
        g = decayed(g, p, decay)

    m = average(x.state("exp_avg"), g, beta1)
    v = average(x.state("exp_avg_sq"), g * g, beta2)
    x.store(exp_avg=m, exp_avg_sq=v)
    if x.option("amsgrad"):
        v = torch.maximum(x.state("max_exp_avg_sq"), v)
        x.store(max_exp_avg_sq=v)

    # √(v/(1−β₂ᵗ)) + eps, multiplied through by the root, so that no element is scaled by it.
    root = (1 - beta2**t).sqrt()
    return p - lr * root / (1 - beta1**t) * m / (v.sqrt() + x.hyper("eps") * root)
