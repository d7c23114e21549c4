from typing import ClassVar, Unpack

import torch
from torch.optim.optimizer import ParamsT

from compiled_optim.core.built_in import BuiltIn
from compiled_optim.core.keywords import Extras, Number
from compiled_optim.core.validation import ZERO_TO_ONE, Ranges
from compiled_optim.rules.adadelta import adadelta


class Adadelta(BuiltIn, torch.optim.Adadelta):
    """torch.optim.Adadelta (Zeiler, arXiv:1212.5701).

        v ← ρ·v + (1−ρ)·g²        Δ = g·√(u + eps) / √(v + eps)
        u ← ρ·u + (1−ρ)·Δ²        p ← p − lr·Δ

    Args:
        params: Parameters, named parameters or groups.
        lr: The learning rate.
        rho: ρ, the decay of both averages.
        eps: Added under both roots.
        weight_decay: Adds weight_decay·p to the gradient.
        foreach: Changes nothing.
        capturable: Changes nothing: every step can be captured.
        maximize: Ascend the gradient.
        differentiable: Must be False.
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
