from typing import Unpack

import torch
from torch.optim.optimizer import ParamsT

from compiled_optim.core.built_in import BuiltIn
from compiled_optim.core.keywords import Extras, Number
from compiled_optim.core.validation import check_pair
from compiled_optim.rules.radam import radam


class RAdam(BuiltIn, torch.optim.RAdam):
    """torch.optim.RAdam (Liu et al., arXiv:1908.03265). m and v are `Adam`'s.

    It is SGD with momentum until v has averaged enough steps, and then Adam at a rate that rises as
    the variance of v falls.

        ρ∞ = 2/(1−β₂) − 1        ρ = ρ∞ − 2t·β₂ᵗ/(1−β₂ᵗ)
        r = √((ρ−4)(ρ−2)·ρ∞ / ((ρ∞−4)(ρ∞−2)·ρ))
        p ← p − lr·m/(1−β₁ᵗ)·(r·√(1−β₂ᵗ)/(√v + eps) if ρ > 5 else 1)

    Args:
        params: Parameters, named parameters or groups.
        lr: The learning rate.
        betas: β₁ and β₂.
        eps: Added to the denominator.
        weight_decay: Adds weight_decay·p to the gradient.
        decoupled_weight_decay: Multiply p by 1 − lr·weight_decay instead, as `AdamW` does.
        foreach: Changes nothing.
        maximize: Ascend the gradient.
        capturable: Changes nothing: every step can be captured.
        differentiable: Must be False.
    """

    _allow_complex = True

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: Number = 1e-8,
        weight_decay: Number = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **extras: Unpack[Extras],
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=check_pair(betas),
            eps=eps,
            weight_decay=weight_decay,
            decoupled_weight_decay=decoupled_weight_decay,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
        )
        super().__init__(params, radam, defaults, **extras)
