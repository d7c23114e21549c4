"""Adam on only the elements that a sparse gradient lists, as torch.optim.SparseAdam."""

import torch
from torch import Tensor

from .common import average, descent_gradient
from .step import Step


def sparse_adam(x: Step) -> Tensor:
    lr, (beta1, beta2), t = x.hyper("lr"), x.hyper("betas"), x.count()
    g, listed = descent_gradient(x), x.listed

    old_m, old_v = x.state("exp_avg"), x.state("exp_avg_sq")
    m, v = average(old_m, g, beta1), average(old_v, g * g, beta2)
    x.store(exp_avg=torch.where(listed, m, old_m), exp_avg_sq=torch.where(listed, v, old_v))

    rate = lr * (1 - beta2**t).sqrt() / (1 - beta1**t)
    return torch.where(listed, x.weight - rate * m / (v.sqrt() + x.hyper("eps")), x.weight)
