from typing import ClassVar, Unpack

import torch
from torch.optim.optimizer import ParamsT

from ..rules.asgd import asgd
from .built_in import BuiltIn
from .rule_optimizer import Extras, Number
from .validation import ANY, Ranges


class ASGD(BuiltIn, torch.optim.ASGD):
    """torch.optim.ASGD (Polyak and Juditsky, 1992), with the keywords of `RuleOptimizer`.

        p ← p·(1 − lambd·η) − η·g            ax ← ax + μ·(p − ax)
        η ← lr / (1 + lambd·lr·t)^alpha      μ ← 1 / max(1, t − t0)

    `foreach` and `capturable` change nothing.
    """

    _allow_complex = True
    _ranges: ClassVar[Ranges] = dict.fromkeys(("lambd", "alpha", "t0"), ANY)

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-2,
        lambd: Number = 1e-4,
        alpha: Number = 0.75,
        t0: Number = 1e6,
        weight_decay: Number = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        **extras: Unpack[Extras],
    ) -> None:
        defaults = dict(
            lr=lr,
            lambd=lambd,
            alpha=alpha,
            t0=t0,
            weight_decay=weight_decay,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
            capturable=capturable,
        )
        super().__init__(params, asgd, defaults, **extras)
