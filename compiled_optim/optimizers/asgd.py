from typing import ClassVar, Unpack

import torch
from torch.optim.optimizer import ParamsT

from compiled_optim.core.built_in import BuiltIn
from compiled_optim.core.keywords import Extras, Number
from compiled_optim.core.validation import ANY, Ranges
from compiled_optim.rules.asgd import asgd


class ASGD(BuiltIn, torch.optim.ASGD):
    """torch.optim.ASGD, averaged SGD (Polyak and Juditsky, 1992). At first η is lr and μ is 1.

        p ← p·(1 − lambd·η) − η·g            ax ← ax + μ·(p − ax)
        η ← lr / (1 + lambd·lr·t)^alpha      μ ← 1 / max(1, t − t0)

    Quirk: a change of lr acts one step late. Departure: the state `eta` and `mu` is float64;
    torch's is float32.

    Args:
        params: Parameters, named parameters or groups.
        lr: The learning rate.
        lambd: The decay of the weight, and of η.
        alpha: The power at which η falls.
        t0: The step from which ax averages the weights.
        weight_decay: Adds weight_decay·p to the gradient.
        foreach: Changes nothing.
        maximize: Ascend the gradient.
        differentiable: Must be False.
        capturable: Changes nothing: every step can be captured.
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
