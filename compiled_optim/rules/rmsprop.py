"""RMSprop (Tieleman and Hinton, 2012), centred as in Graves (arXiv:1308.0850)."""

import torch
from torch import Tensor

from .common import average, weight_and_gradient
from .step import FullStep


def rmsprop(x: FullStep) -> Tensor:
    alpha, (p, g) = x.hyper("alpha"), weight_and_gradient(x)
    x.count()

    v = average(x.state("square_avg"), g * g, alpha)
    x.store(square_avg=v)
    if x.option("centered"):
        m = average(x.state("grad_avg"), g, alpha)
        x.store(grad_avg=m)
        # A steady gradient's variance is lost in the rounding of v and m, and can even be negative.
        lost = 2 * x.resolution("square_avg")
        v = torch.maximum(v - m * m, lost * v) if lost else (v - m * m).clamp(min=0)
    u = g / (v.sqrt() + x.hyper("eps"))

    if x.ever_nonzero("momentum"):
        momentum, old = x.hyper("momentum"), x.state("momentum_buffer")
        u = momentum * old + u
        # While a schedule holds momentum at 0, torch bypasses the buffer.
        x.store(momentum_buffer=torch.where(momentum == 0, old, u))

    return p - x.hyper("lr") * u
