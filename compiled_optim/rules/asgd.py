"""Averaged SGD (Polyak and Juditsky, SIAM J. Control Optim. 30, 1992)."""

import torch
from torch import Tensor

from .common import weight_and_gradient
from .step import Step


def asgd(x: Step) -> Tensor:
    lr, lambd, t = x.hyper("lr"), x.hyper("lambd"), x.count()
    p, g = weight_and_gradient(x)
    # Each step uses the rates that the one before it has set.
    eta, mu = x.state("eta", per="tensor", initial=lr), x.state("mu", per="tensor", initial=1)

    p = p * (1 - lambd * eta) - eta * g
    ax = x.state("ax", initial=x.weight)
    x.store(
        ax=torch.where(mu == 1, p, ax + mu * (p - ax)),
        eta=lr / (1 + lambd * lr * t) ** x.hyper("alpha"),
        mu=1 / (t - x.hyper("t0")).clamp(min=1),
    )
    return p
