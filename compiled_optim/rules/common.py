"""Pieces that several rules share."""

import torch
from torch import Tensor

from .step import Step


def descent_gradient(x: Step) -> Tensor:
    return -x.grad if x.option("maximize") else x.grad


def decayed(g: Tensor, p: Tensor, decay: Tensor) -> Tensor:
    """`g + decay·p`. Without decay, a weight of −inf, such as a masked logit, gives no NaN."""
    return g + decay * torch.where(decay == 0, 0.0, p)


def average(old: Tensor, new: Tensor, beta: Tensor) -> Tensor:
    """One update of an exponential moving average."""
    return beta * old + (1 - beta) * new


def ratio_or_one(top: Tensor, bottom: Tensor) -> Tensor:
    return torch.where((top == 0) | (bottom == 0), 1.0, top / bottom)
