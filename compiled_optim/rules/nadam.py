"""NAdam (Dozat, "Incorporating Nesterov Momentum into Adam", 2016)."""

from torch import Tensor

from .common import moments, weight_and_gradient
from .step import Step


def nadam(x: Step) -> Tensor:
    (beta1, beta2), t = x.hyper("betas"), x.count()
    p, g = weight_and_gradient(x)
    m, v = moments(x, g)

    mu, next_mu = (beta1 * (1 - 0.5 * 0.96 ** (n * x.hyper("momentum_decay"))) for n in (t, t + 1))
    product = x.state("mu_product", per="tensor", initial=1) * mu
    x.store(mu_product=product)

    root = (1 - beta2**t).sqrt()
    rate = x.hyper("lr") * root
    u = rate * (1 - mu) / (1 - product) * g + rate * next_mu / (1 - product * next_mu) * m
    return p - u / (v.sqrt() + x.hyper("eps") * root)
