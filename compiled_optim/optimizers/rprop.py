from typing import ClassVar, Unpack

import torch
from torch.optim.optimizer import ParamsT

from compiled_optim.core.built_in import BuiltIn
from compiled_optim.core.keywords import Extras, Number
from compiled_optim.core.validation import ANY, Range, Ranges, check_pair
from compiled_optim.rules.rprop import rprop


class Rprop(BuiltIn, torch.optim.Rprop):
    """torch.optim.Rprop (Riedmiller and Braun, 1993): a step size s for each element.

        s ← s·etas[1] where g keeps its sign, and s·etas[0] where it turns, within step_sizes
        p ← p − s·sign(g), except where it turns

    Quirk: lr is read only at a tensor's first step, so a scheduler has no later effect.

    Args:
        params: Parameters, named parameters or groups.
        lr: The first value of s.
        etas: The factors that shorten and lengthen s.
        step_sizes: The least and the largest s.
        capturable: Changes nothing: every step can be captured.
        foreach: Changes nothing.
        maximize: Ascend the gradient.
        differentiable: Must be False.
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
