from typing import ClassVar, Unpack

import torch
from torch.optim.optimizer import ParamsT

from ..rules.rprop import rprop
from .built_in import BuiltIn
from .rule_optimizer import Extras, Number
from .validation import ANY, Range, Ranges, check_pair


class Rprop(BuiltIn, torch.optim.Rprop):
    """torch.optim.Rprop (Riedmiller and Braun, 1993), with the keywords of `RuleOptimizer`.

    Each element moves against its gradient's sign by a step of its own, which starts at lr. The
    step is multiplied by etas[1] while the sign holds, and by etas[0] when it turns.

    `foreach` and `capturable` change nothing.
    """

    _allow_complex = True
    _ranges: ClassVar[Ranges] = {
        "etas": [Range(above=0, below=1), Range(above=1)],
        "step_sizes": [ANY, ANY],
    }

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-2,
        etas: tuple[Number, Number] = (0.5, 1.2),
        step_sizes: tuple[Number, Number] = (1e-6, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **extras: Unpack[Extras],
    ) -> None:
        defaults = dict(
            lr=lr,
            etas=check_pair(etas, "etas"),
            step_sizes=check_pair(step_sizes, "step_sizes"),
            capturable=capturable,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
        )
        super().__init__(params, rprop, defaults, **extras)
