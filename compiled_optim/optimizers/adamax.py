from typing import Unpack

import torch
from torch.optim.optimizer import ParamsT

from compiled_optim.core.built_in import BuiltIn
from compiled_optim.core.keywords import Extras, Number
from compiled_optim.core.validation import check_pair
from compiled_optim.rules.adamax import adamax


class Adamax(BuiltIn, torch.optim.Adamax):
    """torch.optim.Adamax (Kingma and Ba, arXiv:1412.6980).

        m ← β₁·m + (1−β₁)·g        u ← max(β₂·u, |g| + eps)        p ← p − lr·m/(1−β₁ᵗ) / u

    Args:
        params: Parameters, named parameters or groups.
        lr: The learning rate.
        betas: β₁ and β₂.
        eps: Added to |g|.
        weight_decay: Adds weight_decay·p to the gradient.
        foreach: Changes nothing.
        maximize: Ascend the gradient.
        differentiable: Must be False.
        capturable: Changes nothing: every step can be captured.
    """

    _allow_complex = True

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 2e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: Number = 1e-8,
        weight_decay: Number = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        **extras: Unpack[Extras],
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=check_pair(betas),
            eps=eps,
            weight_decay=weight_decay,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
            capturable=capturable,
        )
        super().__init__(params, adamax, defaults, **extras)
