from typing import Unpack

import torch
from torch.optim.optimizer import ParamsT

from ..rules.radam import radam
from .built_in import BuiltIn
from .rule_optimizer import Extras, Number
from .validation import check_pair


class RAdam(BuiltIn, torch.optim.RAdam):
    """torch.optim.RAdam (arXiv:1908.03265), with the keywords of `RuleOptimizer`.

    It is SGD with momentum until v has averaged enough steps, and then Adam at a rate that rises
    as the variance of v falls.

    `foreach` and `capturable` change nothing.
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
