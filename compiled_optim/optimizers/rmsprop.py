from typing import ClassVar, Unpack

import torch
from torch.optim.optimizer import ParamsT

from compiled_optim.core.built_in import BuiltIn
from compiled_optim.core.keywords import Extras, Number
from compiled_optim.core.validation import NON_NEGATIVE, Ranges
from compiled_optim.rules.rmsprop import rmsprop


class RMSprop(BuiltIn, torch.optim.RMSprop):
    """torch.optim.RMSprop (Tieleman and Hinton, 2012).

        v ← α·v + (1−α)·g²        b ← momentum·b + g / (√v + eps)        p ← p − lr·b

    Departure: where rounding takes the centered variance below 0 we use 0, and torch gets NaN. With
    16-bit or 8-bit state that variance is at least v times twice the state's resolution, since less
    is rounding error. So a gradient that is steadier than about 12%, or 36% with 8 bits, gets
    shorter steps than in float32.

    Args:
        params: Parameters, named parameters or groups.
        lr: The learning rate.
        alpha: α, the decay of the averages.
        eps: Added to the denominator.
        weight_decay: Adds weight_decay·p to the gradient.
        momentum: The decay of b.
        centered: Subtract the square of the average gradient from v.
        capturable: Changes nothing: every step can be captured.
        foreach: Changes nothing.
        maximize: Ascend the gradient.
        differentiable: Must be False.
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
