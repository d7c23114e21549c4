"""Adagrad (Duchi et al., JMLR 12, 2011), and DeltaAdaGrad (from yxhong-tw/DeltaAdaGrad)."""

import torch
from torch import Tensor

from .common import decayed, descent_gradient
from .step import FullStep, Step


def adagrad(x: Step) -> Tensor:
    return _descend(x, _gradient(x), x.hyper("lr"))


def delta_adagrad(x: FullStep) -> Tensor:
    delta = x.step_input("loss") - x.state("previous_loss", per="optimizer")
    x.store(previous_loss=x.step_input("loss"))

    g = _gradient(x)
    norm, accumulated = x.norm(g), x.sum(_squares(x))
    q = torch.where(norm == 0, 0.0, norm / (1 + delta))
    q = torch.where(accumulated == 0, q, q / accumulated)
    total, tensors = (x.sum_over_tensors(term, "group") for term in (q, torch.ones_like(q)))

    return _descend(x, g, x.hyper("lr") * (total / tensors).clamp(0.001, 0.1))


def _gradient(x: Step) -> Tensor:
    return decayed(descent_gradient(x), x.weight, x.hyper("weight_decay"))


def _squares(x: Step) -> Tensor:
    return x.state("sum", initial=x.option("initial_accumulator_value"))


def _descend(x: Step, g: Tensor, lr: Tensor) -> Tensor:
    t, squares = x.count(), _squares(x) + g * g
    x.store(sum=squares)
    rate = lr / (1 + (t - 1) * x.hyper("lr_decay"))
    # With an eps of 0, the rows that a sparse gradient leaves out would be 0/0.
    eps = x.hyper("eps").clamp(min=torch.finfo(torch.float32).smallest_normal)
    return x.weight - rate * g / (squares.sqrt() + eps)
