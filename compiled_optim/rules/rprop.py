"""Rprop (Riedmiller and Braun, ICNN 1993), without taking a step back."""

import torch
from torch import Tensor

from .common import descent_gradient
from .step import Step


def rprop(x: Step) -> Tensor:
    (shrink, grow), (smallest, largest) = x.hyper("etas"), x.hyper("step_sizes")
    g = descent_gradient(x)
    x.count()

    agreement = g * x.state("prev")
    factor = torch.where(agreement > 0, grow, torch.where(agreement < 0, shrink, 1.0))
    size = (x.state("step_size", initial=x.hyper("lr")) * factor).clamp(smallest, largest)
    g = torch.where(agreement < 0, 0.0, g)
    x.store(prev=g, step_size=size)
    return x.weight - size * g.sign()
