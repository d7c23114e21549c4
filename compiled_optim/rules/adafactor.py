"""Adafactor (Shazeer and Stern, arXiv:1804.04235), in the form that torch.optim gives it."""

import torch
from torch import Tensor

from .common import descent_gradient
from .step import Per, Step


def adafactor(x: Step) -> Tensor:
    lr, (eps1, eps2), t = x.hyper("lr"), x.hyper("eps"), x.count()
    if eps1 is None:
        # torch takes that of the weight's dtype, which in 16 bits is above most gradients.
        is_as_torch = x.dtype.itemsize > 2 or x.option("precision") == "native"
        eps1 = torch.full_like(t, torch.finfo(x.dtype if is_as_torch else torch.float32).eps)
    p, g, share = x.weight, descent_gradient(x), t ** x.hyper("beta2_decay")

    def average(name: str, per: Per, value: Tensor) -> Tensor:
        new = x.state(name, per) + share * (value - x.state(name, per))
        x.store(**{name: new})
        return new

    if x.ndim > 1:
        rows = average("row_var", "row", x.mean(g * g, "row"))
        columns = average("col_var", "matrix_column", x.mean(g * g, "matrix_column"))
        v = rows * (1 / torch.maximum(x.mean(rows, "matrix"), eps1)) * columns
    else:
        v = average("variance", "element", g * g)
    u = g / torch.maximum(v, eps1 * eps1).sqrt()

    rate = torch.minimum(lr, 1 / t.sqrt()) * torch.maximum(x.mean(p * p).sqrt(), eps2)
    clip = (x.mean(u * u).sqrt() / x.hyper("d")).clamp(min=1)
    return p * (1 - lr * x.hyper("weight_decay")) - rate / clip * u
