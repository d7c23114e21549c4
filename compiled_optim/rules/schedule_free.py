"""Schedule-free AdamW (Defazio et al., arXiv:2405.15682)."""

import torch
from torch import Tensor

from .common import average, decayed
from .step import Step


def adamw_schedule_free(x: Step) -> Tensor:
    """The weight is y, a point between the iterate z and the average of all iterates."""
    (beta1, beta2), warmup = x.hyper("betas"), x.hyper("warmup_steps")
    y, g, t = x.weight, x.grad, x.count("k", per="group")

    lr = x.hyper("lr") * torch.where(t - 1 < warmup, t / warmup, 1.0)
    lr_max = torch.maximum(x.state("lr_max", per="group", initial=-1), lr)
    weight = t ** x.hyper("r") * lr_max ** x.hyper("weight_lr_power")
    total = x.state("weight_sum", per="group") + weight
    share = torch.where(total == 0, 0.0, weight / total)
    x.state("scheduled_lr", per="group")
    x.store(lr_max=lr_max, weight_sum=total, scheduled_lr=lr)

    v, root = average(x.state("exp_avg_sq"), g * g, beta2), (1 - beta2**t).sqrt()
    u = decayed(root * g / (v.sqrt() + x.hyper("eps") * root), y, x.hyper("weight_decay"))
    z = x.state("z", initial=x.weight)
    x.store(exp_avg_sq=v, z=z - lr * u)
    return y + share * (z - y) - lr * (1 - beta1 * (1 - share)) * u
