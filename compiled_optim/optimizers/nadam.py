from typing import ClassVar, Unpack

import torch
from torch.optim.optimizer import ParamsT

from compiled_optim.core.built_in import BuiltIn
from compiled_optim.core.keywords import Extras, Number
from compiled_optim.core.validation import NON_NEGATIVE, Ranges, check_pair
from compiled_optim.rules.nadam import nadam


class NAdam(BuiltIn, torch.optim.NAdam):
    """torch.optim.NAdam (Dozat, 2016): Adam with Nesterov's momentum. m and v are `Adam`'s.

        μₜ = β₁·(1 − 0.96^(t·momentum_decay)/2)        Πₜ = μ₁⋯μₜ
        p ← p − lr·(μₜ₊₁·m/(1−Πₜ₊₁) + (1−μₜ)·g/(1−Πₜ)) / (√(v/(1−β₂ᵗ)) + eps)

    Departure: the state `mu_product` is float64; torch's is float32.

    Args:
        params: Parameters, named parameters or groups.
        lr: The learning rate.
        betas: β₁ and β₂.
        eps: Added to the denominator.
        weight_decay: Adds weight_decay·p to the gradient.
        momentum_decay: How fast μ rises towards β₁.
        decoupled_weight_decay: Multiply p by 1 − lr·weight_decay instead, as `AdamW` does.
        foreach: Changes nothing.
        maximize: Ascend the gradient.
        capturable: Changes nothing: every step can be captured.
        differentiable: Must be False.
    """

    _allow_complex = True
    _ranges: ClassVar[Ranges] = {"momentum_decay": NON_NEGATIVE}

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 2e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: Number = 1e-8,
        weight_decay: Number = 0,
        momentum_decay: Number = 4e-3,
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
            momentum_decay=momentum_decay,
            decoupled_weight_decay=decoupled_weight_decay,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
        )
        super().__init__(params, nadam, defaults, **extras)
