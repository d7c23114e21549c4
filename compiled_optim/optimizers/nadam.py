from typing import ClassVar, Unpack

import torch
from torch.optim.optimizer import ParamsT

from ..rules.nadam import nadam
from .built_in import BuiltIn
from .rule_optimizer import Extras, Number
from .validation import NON_NEGATIVE, Ranges, check_pair


class NAdam(BuiltIn, torch.optim.NAdam):
    """torch.optim.NAdam (Dozat, 2016), with the keywords of `RuleOptimizer`.

    It is Adam with Nesterov's momentum, which rises as μₜ = β₁·(1 − 0.96^(t·momentum_decay)/2).

    `foreach` and `capturable` change nothing.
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
