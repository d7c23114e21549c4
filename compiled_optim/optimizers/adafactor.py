from collections.abc import Mapping
from typing import Any, ClassVar, Unpack

import torch
from torch.optim.optimizer import ParamsT

from compiled_optim.core.built_in import BuiltIn
from compiled_optim.core.keywords import Extras, Number
from compiled_optim.core.validation import NON_NEGATIVE, Range, Ranges, check_pair
from compiled_optim.engine.groups import Group
from compiled_optim.rules.adafactor import adafactor


class Adafactor(BuiltIn, torch.optim.Adafactor):
    """torch.optim.Adafactor (Shazeer and Stern, arXiv:1804.04235).

    It keeps one number for each row and each column of the last two dimensions, and for a vector
    one for each element. For bf16 and fp16 weights, R and C are float32.

        β = 1 − t^beta2_decay
        R ← β·R + (1−β)·(row means of g²)        C ← β·C + (1−β)·(column means of g²)
        u = g / max(√(R·C / max(mean R, eps[0])), eps[0])
        p ← p·(1 − lr·weight_decay) − min(lr, 1/√t)·max(RMS(p), eps[1])·u / max(1, RMS(u)/d)

    The Adafactor of transformers takes other steps. `AGC` around this one refuses weights of rank 4
    or more, which the two would cut along different dimensions.

    Args:
        params: Parameters, named parameters or groups.
        lr: The largest step, relative to the weight's root mean square.
        beta2_decay: The power of t at which β approaches 1.
        eps: The least root of the second moment, and the least RMS(p). None for the first means the
            epsilon of the weight's dtype, but float32's for 16-bit weights unless `precision` is
            "native".
        d: The largest root mean square of u.
        weight_decay: The share of the weight that a step takes away, over lr.
        foreach: Changes nothing.
        maximize: Ascend the gradient.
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
