from collections.abc import Mapping
from typing import Any, ClassVar, Unpack

import torch
from torch.optim.optimizer import ParamsT

from ..rules.adafactor import adafactor
from ..runtime import Group
from .built_in import BuiltIn
from .rule_optimizer import Extras, Number
from .validation import NON_NEGATIVE, Range, Ranges, check_pair


class Adafactor(BuiltIn, torch.optim.Adafactor):
    """torch.optim.Adafactor (arXiv:1804.04235), with the keywords of `RuleOptimizer`.

        R and C average the row and column means of g², at the rate t^beta2_decay
        u = g / √(R·C / mean R),  limited to an RMS of d
        p ← p·(1 − lr·weight_decay) − min(lr, 1/√t)·max(RMS(p), eps[1])·u

    `foreach` changes nothing.
    """

    _ranges: ClassVar[Ranges] = {
        "beta2_decay": Range(at_most=0),
        "eps": [NON_NEGATIVE, NON_NEGATIVE],
        "d": Range(at_least=1),
    }

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-2,
        beta2_decay: Number = -0.8,
        eps: tuple[Number | None, Number] = (None, 1e-3),
        d: Number = 1.0,
        weight_decay: Number = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        **extras: Unpack[Extras],
    ) -> None:
        numbers = dict(lr=lr, beta2_decay=beta2_decay, eps=check_pair(eps, "eps"), d=d)
        others = dict(weight_decay=weight_decay, foreach=foreach, maximize=maximize)
        super().__init__(params, adafactor, {**numbers, **others}, **extras)

    @classmethod
    def _check_group(cls, group: Group, defaults: Mapping[str, Any], read: bool = False) -> None:
        first, second = check_pair(group.get("eps", defaults["eps"]), "eps")
        # None stands for the precision of the parameter's dtype.
        super()._check_group(
            group | {"eps": (0 if first is None else first, second)}, defaults, read
        )
