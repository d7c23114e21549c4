"""MARS (Yuan et al., arXiv:2411.10438): AdamW or Lion on a gradient of reduced variance."""

import torch
from torch import Tensor

from .common import average, cautious, decayed
from .step import Step


def mars(x: Step) -> Tensor:
    lr, t, g, last = x.hyper("lr"), x.count(), x.grad, x.state("last_grad")
    is_corrected = x.ndim > 1 or x.option("optimize_1d")
    if is_corrected:
        beta1, beta2 = x.hyper("betas")
        gain = torch.where(t > 1, x.hyper("gamma") * beta1 / (1 - beta1), 0.0)
        c = g + gain * (g - last)
        c = c * (1 / x.norm(c).clamp(min=1))
    else:
        (beta1, beta2), lr, c = x.hyper("betas_1d"), lr * x.hyper("lr_1d_factor"), g

    m = average(x.state("exp_avg"), c, beta1)
    x.store(exp_avg=m, last_grad=g)
    m = cautious(x, m, g)
    if is_corrected and x.option("mars_type") == "lion":
        u = m.sign()
    else:
        v = average(x.state("exp_avg_sq"), c * c, beta2)
        x.store(exp_avg_sq=v)
        # As in Adam, multiplied through by the root.
        root = (1 - beta2**t).sqrt()
        u = root / (1 - beta1**t) * m / (v.sqrt() + x.hyper("eps") * root)
    return x.weight - lr * decayed(u, x.weight, x.hyper("weight_decay"))
