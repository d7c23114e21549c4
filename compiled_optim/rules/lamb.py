"""LAMB (You et al., arXiv:1904.00962), with the idle rows of torch_brain's SparseLamb."""

import torch
from torch import Tensor

from .common import average, cautious, decayed, ratio_or_one
from .step import Step


def lamb(x: Step) -> Tensor:
    lr, (beta1, beta2) = x.hyper("lr"), x.hyper("betas")
    p, g, t = x.weight, x.grad, x.count()
    sparse = x.option("sparse", False)
    freeze = sparse and x.option("idle_rows") == "freeze"

    old_m, old_v = x.state("exp_avg"), x.state("exp_avg_sq")
    m, v = average(old_m, g, beta1), average(old_v, g * g, beta2)
    if sparse:
        idle = x.sum(g.abs(), per="row") == 0
        m = torch.where(idle, old_m if freeze else 0.0, m)
        v = torch.where(idle, old_v if freeze else 0.0, v)
    u = cautious(x, m, g) / (v.sqrt() + x.hyper("eps"))
    # With eps = 0, an idle row would put 0 / 0 into the norm.
    u = decayed(torch.where(idle, 0.0, u) if sparse else u, p, x.hyper("weight_decay"))

    def norm(value: Tensor) -> Tensor:
        return x.norm(torch.where(idle, 0.0, value) if freeze else value)

    weight_norm, adam_norm = torch.minimum(norm(p), x.hyper("clamp_value")), norm(u)
    trust_ratio = ratio_or_one(weight_norm, adam_norm)
    logged = {"weight_norm": weight_norm, "adam_norm": adam_norm, "trust_ratio": trust_ratio}
    for name in logged:
        x.state(name, per="tensor")
    x.store(exp_avg=m, exp_avg_sq=v, **logged)

    if x.option("debias"):
        lr = lr * (1 - beta2**t).sqrt() / (1 - beta1**t)
    new = p - (lr if x.option("adam") else lr * trust_ratio) * u
    return torch.where(idle, p, new) if sparse else new
