from typing import ClassVar, Unpack

from torch.optim.optimizer import ParamsT

from compiled_optim.core.built_in import BuiltIn, caution_option
from compiled_optim.core.keywords import Extras, Number
from compiled_optim.core.validation import (
    ANY,
    NON_NEGATIVE,
    POSITIVE,
    ZERO_TO_ONE,
    Ranges,
    check_pair,
)
from compiled_optim.rules.lion import lion


class Lion(BuiltIn):
    """Lion (Chen et al., arXiv:2302.06675), with the arguments and checkpoints of lion-pytorch.

        p ← p·(1 − lr·weight_decay) − lr·sign(β₁·m + (1−β₁)·g)        m ← β₂·m + (1−β₂)·g

    Args:
        params: Parameters, named parameters or groups.
        lr: The learning rate, which is each element's step.
        betas: β₁ and β₂.
        weight_decay: The share of the weight that a step takes away, over lr.
        use_triton: Changes nothing.
        decoupled_weight_decay: Divide the decay by the constructor's lr, the groups' `init_lr`.
        caution: Move only the elements whose update agrees with their gradient (arXiv:2411.16085).
        cautious_decay: Decay only where the update also moves the weight towards 0
            (arXiv:2510.12402).
    """

    _optional_keys = ("init_lr",)
    _ranges: ClassVar[Ranges] = {"betas": ZERO_TO_ONE, "weight_decay": ANY}

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-4,
        betas: tuple[Number, Number] = (0.9, 0.99),
        weight_decay: Number = 0.0,
        use_triton: bool = False,
        decoupled_weight_decay: bool = False,
        *,
        caution: bool = False,
        cautious_decay: bool = False,
        **extras: Unpack[Extras],
    ) -> None:
        (POSITIVE if decoupled_weight_decay else NON_NEGATIVE).check("lr", lr, read=True)
        defaults = dict(
            lr=lr,
            betas=check_pair(betas),
            weight_decay=weight_decay,
            decoupled_weight_decay=decoupled_weight_decay,
            init_lr=float(lr),
            **caution_option(caution, cautious_decay),
        )
        super().__init__(params, lion, defaults, **extras)
