from typing import ClassVar, Unpack

import torch
from torch.optim.optimizer import ParamsT

from ..rules.rmsprop import rmsprop
from .built_in import BuiltIn
from .rule_optimizer import Extras, Number
from .validation import NON_NEGATIVE, Ranges


class RMSprop(BuiltIn, torch.optim.RMSprop):
    """torch.optim.RMSprop (Tieleman and Hinton, 2012), with the keywords of `RuleOptimizer`.

        v ← α·v + (1−α)·g²        b ← momentum·b + g / (√v + eps)        p ← p − lr·b

    `centered` takes the square of the average gradient from v.

    `foreach` and `capturable` change nothing.
    """

    _allow_complex = True
    _ranges: ClassVar[Ranges] = {"alpha": NON_NEGATIVE}

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-2,
        alpha: Number = 0.99,
        eps: Number = 1e-8,
        weight_decay: Number = 0,
        momentum: Number = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **extras: Unpack[Extras],
    ) -> None:
        defaults = dict(
            lr=lr,
            alpha=alpha,
            eps=eps,
            weight_decay=weight_decay,
            momentum=momentum,
            centered=centered,
            capturable=capturable,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
        )
        super().__init__(params, rmsprop, defaults, **extras)
