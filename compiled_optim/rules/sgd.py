"""Stochastic gradient descent, with the momentum of torch.optim.SGD."""

import torch
from torch import Tensor

from .common import descent_gradient
from .step import FullStep


def sgd(x: FullStep) -> Tensor:
    g = descent_gradient(x) + x.hyper("weight_decay") * x.weight

    if x.ever_nonzero("momentum"):
        momentum, old = x.hyper("momentum"), x.state("momentum_buffer")
        gain = torch.where(x.is_fresh("momentum_buffer"), 1.0, 1 - x.hyper("dampening"))
        # While a schedule holds momentum at 0, torch bypasses the buffer and its dampening.
        buffer = momentum * old + torch.where(momentum == 0, 1.0, gain) * g
        x.store(momentum_buffer=torch.where(momentum == 0, old, buffer))
        g = g + momentum * buffer if x.option("nesterov") else buffer

    return x.weight - x.hyper("lr") * g
