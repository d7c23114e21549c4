"""Stochastic gradient descent, with the momentum of torch.optim.SGD."""

import torch
from torch import Tensor

from .common import decayed, descent_gradient
from .step import FullStep


def sgd(x: FullStep) -> Tensor:
    g = decayed(descent_gradient(x), x.weight, x.hyper("weight_decay"))

    if x.ever_nonzero("momentum"):
        momentum, old = x.hyper("momentum"), x.state("momentum_buffer")
        # While a schedule holds momentum at 0, torch bypasses the buffer and its dampening.
        bypass, damped = momentum == 0, g
        if x.ever_nonzero("dampening"):
            undamped = bypass | x.is_fresh("momentum_buffer", writes=~bypass)
            damped = torch.where(undamped, 1.0, 1 - x.hyper("dampening")) * g
        buffer = momentum * old + damped
        x.store(momentum_buffer=torch.where(bypass, old, buffer))
        g = g + momentum * buffer if x.option("nesterov") else buffer

    return x.weight - x.hyper("lr") * g
