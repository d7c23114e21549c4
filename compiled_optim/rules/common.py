"""Pieces that several rules share."""

import torch
from torch import Tensor

from .step import Step


def descent_gradient(x: Step) -> Tensor:
    return -x.grad if x.option("maximize") else x.grad


def decayed(g: Tensor, p: Tensor, decay: Tensor) -> Tensor:
    """`g + decay·p`. Without decay, a weight of −inf, such as a masked logit, gives no NaN."""
    return g + decay * torch.where(decay == 0, 0.0, p)


def weight_and_gradient(x: Step) -> tuple[Tensor, Tensor]:
    """Both after decay, which `decoupled_weight_decay` applies to the weight, not the gradient."""
    p, g, decay = x.weight, descent_gradient(x), x.hyper("weight_decay")
    if x.option("decoupled_weight_decay", False):
        return p * (1 - x.hyper("lr") * decay), g
    return p, decayed(g, p, decay)


def decay_rate(x: Step) -> Tensor:
    """lr, or with `corrected_weight_decay`, lr² over its peak (Defazio, arXiv:2506.02285)."""
    lr = x.hyper("lr")
    return lr * lr / x.hyper("max_lr_snapshot") if x.option("corrected_weight_decay") else lr


def average(old: Tensor, new: Tensor, beta: Tensor) -> Tensor:
    """One update of an exponential moving average."""
    return beta * old + (1 - beta) * new


def moments(x: Step, g: Tensor) -> tuple[Tensor, Tensor]:
    """Advance and store Adam's averages of `g` and of its square."""
    beta1, beta2 = x.hyper("betas")
    m = average(x.state("exp_avg"), g, beta1)
    v = average(x.state("exp_avg_sq"), g * g, beta2)
    x.store(exp_avg=m, exp_avg_sq=v)
    return m, v


def cautious(x: Step, update: Tensor, g: Tensor) -> Tensor:
    """With `caution`, only what agrees with `g`, scaled up (Liang et al., arXiv:2411.16085)."""
    if not x.option("caution", False):
        return update
    agrees = torch.where(update * g > 0, torch.ones_like(g), 0.0)
    return update * agrees * (1 / x.mean(agrees).clamp(min=1e-3))


def where_decay_acts(x: Step, value: Tensor, update: Tensor) -> Tensor:
    """`value`, or with `cautious_decay`, 0 where `update` takes the weight away from 0.

    `update` is what the rule subtracts, at any positive scale (Chen et al., arXiv:2510.12402).
    """
    if not x.option("cautious_decay", False):
        return value
    return torch.where(update * x.weight >= 0, value, 0.0)


def ratio_or_one(top: Tensor, bottom: Tensor) -> Tensor:
    return torch.where((top == 0) | (bottom == 0), 1.0, top / bottom)
