from typing import ClassVar, Unpack

import torch
from torch.optim.optimizer import ParamsT

from ..rules.adadelta import adadelta
from .built_in import BuiltIn
from .rule_optimizer import Extras, Number
from .validation import ZERO_TO_ONE, Ranges


class Adadelta(BuiltIn, torch.optim.Adadelta):
    """torch.optim.Adadelta (arXiv:1212.5701), with the keywords of `RuleOptimizer`.

        v ← ρ·v + (1−ρ)·g²        Δ = g·√(u + eps) / √(v + eps)
        u ← ρ·u + (1−ρ)·Δ²        p ← p − lr·Δ

    `foreach` and `capturable` change nothing.
    """

    _allow_complex = True
    _ranges: ClassVar[Ranges] = {"rho": ZERO_TO_ONE}

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1.0,
        rho: Number = 0.9,
        eps: Number = 1e-6,
        weight_decay: Number = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
        **extras: Unpack[Extras],
    ) -> None:
        defaults = dict(
            lr=lr,
            rho=rho,
            eps=eps,
            weight_decay=weight_decay,
            foreach=foreach,
            capturable=capturable,
            maximize=maximize,
            differentiable=differentiable,
        )
        super().__init__(params, adadelta, defaults, **extras)
