"""Prodigy (Mishchenko and Defazio, arXiv:2306.06101): Adam that estimates its own rate, d."""

import torch
from torch import Tensor

from .common import decayed
from .step import Step


def prodigy(x: Step) -> Tensor:
    lr, (beta1, beta2), decay = x.hyper("lr"), x.hyper("betas"), x.hyper("weight_decay")
    beta3 = beta2.sqrt() if x.option("beta3") is None else x.hyper("beta3")
    p = x.weight
    g = x.grad if x.option("decouple") else decayed(x.grad, p, decay)

    d, t = x.state("d", per="optimizer"), x.count("k", per="optimizer")
    rate = d * (1 - beta2**t).sqrt() / (1 - beta1**t) if x.option("use_bias_correction") else d
    growth = d / x.hyper("d0")

    # A group whose lr is 0 keeps its averages, and has no say in d.
    learns = torch.where(lr > 0, torch.ones_like(lr), 0.0)

    def advance(name: str, beta: Tensor, weight: Tensor, value: Tensor) -> Tensor:
        new = torch.where(lr > 0, beta, 1.0) * x.state(name) + learns * weight * value
        x.store(**{name: new})
        return new

    m = advance("exp_avg", beta1, d * (1 - beta1), g)
    v = advance("exp_avg_sq", beta2, d * d * (1 - beta2), g * g)
    s = advance("s", beta3, growth * (d if x.option("safeguard_warmup") else rate * lr), g)

    progress = growth * rate * lr * x.sum(g * (x.state("p0", initial=x.weight) - p))
    numerator = beta3 * x.state("d_numerator", per="optimizer") + x.sum_over_tensors(progress)
    denominator = x.sum_over_tensors(learns * x.sum(s.abs()))
    # Every lr is 0 or this one.
    shared_lr = x.sum_over_tensors(lr) / x.sum_over_tensors(learns)

    d_hat = x.hyper("d_coef") * numerator / denominator
    d_max = torch.maximum(x.state("d_max", per="optimizer"), d_hat)
    base = torch.where(d == x.hyper("d0"), torch.maximum(d, d_hat), d)
    new_d = torch.minimum(d_max, base * x.hyper("growth_rate"))

    # Until there has been a gradient, nothing moves and nothing is counted.
    moves = denominator != 0
    estimates = dict(d_numerator=numerator, d_denom=denominator, d_hat=d_hat, d_max=d_max)
    for name, value in dict(estimates, d=new_d).items():
        x.store(**{name: torch.where(moves, value, x.state(name, per="optimizer"))})
    count = x.count()
    x.store(k=torch.where(moves, t, t - 1), step=torch.where(moves, count, count - 1))

    size, new_d = torch.where(moves, rate * shared_lr, 0.0), torch.where(moves, new_d, d)
    if x.option("decouple"):
        p = p * (1 - size * decay)
    # Without momentum, the gradient is scaled by the new d.
    size = torch.where(beta1 > 0, size, size * new_d / d)
    return p - size * m / (v.sqrt() + new_d * x.hyper("eps"))
