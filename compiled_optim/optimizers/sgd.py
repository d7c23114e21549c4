from typing import Unpack

import torch
from torch.optim.optimizer import ParamsT

from compiled_optim.core.built_in import BuiltIn
from compiled_optim.core.keywords import Extras, Number
from compiled_optim.engine.groups import Group, is_zero
from compiled_optim.engine.inputs import SparseSupport
from compiled_optim.rules.sgd import sgd


class SGD(BuiltIn, torch.optim.SGD):
    """torch.optim.SGD, with the momentum of Sutskever et al. (ICML 2013).

        g ← g + weight_decay·p
        b ← momentum·b + (1 − dampening)·g        (b = g at first)
        p ← p − lr·(g + momentum·b if nesterov else b)

    It takes sparse COO gradients. Without momentum or decay, a large table then costs time only for
    the rows that are listed.

    Args:
        params: Parameters, named parameters or groups.
        lr: The learning rate.
        momentum: The decay of b.
        dampening: The share of the gradient that b leaves out.
        weight_decay: Adds weight_decay·p to the gradient.
        nesterov: Look one step ahead. It needs a momentum, and no dampening.
        maximize: Ascend the gradient.
        foreach: Changes nothing.
        differentiable: Must be False.
        fused: Take the scale of a GradScaler inside the step, as in torch.
        capturable: Changes nothing: every step can be captured.
    """

    _allow_complex = True

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        momentum: Number = 0,
        dampening: Number = 0,
        weight_decay: Number = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        capturable: bool = False,
        **extras: Unpack[Extras],
    ) -> None:
        defaults = dict(
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
            foreach=foreach,
            differentiable=differentiable,
            fused=fused,
        )
        self._check_group(defaults, defaults, read=True)
        if nesterov and (momentum == 0 or dampening != 0):
            raise ValueError("nesterov needs a momentum above 0, and no dampening")
        super().__init__(params, sgd, defaults, **extras)

    @staticmethod
    def _sparse_support(group: Group) -> SparseSupport:
        return "rows" if is_zero(group["momentum"]) and is_zero(group["weight_decay"]) else "dense"
