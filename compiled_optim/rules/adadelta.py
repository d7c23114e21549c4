"""Adadelta (Zeiler, arXiv:1212.5701)."""

from torch import Tensor

from .common import average, weight_and_gradient
from .step import Step


def adadelta(x: Step) -> Tensor:
    rho, eps, (p, g) = x.hyper("rho"), x.hyper("eps"), weight_and_gradient(x)
    x.count()

    v, u = average(x.state("square_avg"), g * g, rho), x.state("acc_delta")
    delta = g * ((u + eps) / (v + eps)).sqrt()
    x.store(square_avg=v, acc_delta=average(u, delta * delta, rho))
    return p - x.hyper("lr") * delta
