from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Unpack

from torch.optim.optimizer import ParamsT

from compiled_optim.core.built_in import BuiltIn
from compiled_optim.core.keywords import Extras, Number
from compiled_optim.core.validation import FRACTION, Ranges, check_choice, check_pair
from compiled_optim.engine.groups import Group
from compiled_optim.rules.mars import mars


class MARS(BuiltIn):
    """MARS (Yuan et al., arXiv:2411.10438), with the arguments and checkpoints of timm's.

    It is AdamW on a gradient that is corrected by its change since the last update:

        c = g + gamma·β₁/(1−β₁)·(g − last g)        c ← c / max(1, ‖c‖)
        m ← β₁·m + (1−β₁)·c        v ← β₂·v + (1−β₂)·c²
        p ← p − lr·(m/(1−β₁ᵗ) / (√(v/(1−β₂ᵗ)) + eps) + weight_decay·p)

    A tensor's first update has no correction. Vectors and scalars get plain AdamW.

    Args:
        params: Parameters, named parameters or groups.
        lr: The learning rate.
        betas: β₁ and β₂.
        eps: Added to the denominator.
        weight_decay: Decoupled from the gradient, as in AdamW.
        gamma: The strength of the correction.
        mars_type: With "lion", the step is sign(m), and there is no v.
        optimize_1d: Treat vectors and scalars as all other tensors.
        lr_1d_factor: The factor on lr for the tensors that get plain AdamW.
        betas_1d: Their β₁ and β₂. None means `betas`.
        caution: Move only the elements whose update agrees with their gradient (arXiv:2411.16085).
    """

    _ranges: ClassVar[Ranges] = {"betas_1d": [FRACTION] * 2}

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 3e-3,
        betas: tuple[Number, Number] = (0.9, 0.99),
        eps: Number = 1e-8,
        weight_decay: Number = 0.0,
        gamma: Number = 0.025,
        mars_type: Literal["adamw", "lion"] = "adamw",
        optimize_1d: bool = False,
        lr_1d_factor: Number = 1.0,
        betas_1d: tuple[Number, Number] | None = None,
        caution: bool = False,
        **extras: Unpack[Extras],
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=check_pair(betas),
            eps=eps,
            weight_decay=weight_decay,
            mars_type=mars_type,
            gamma=gamma,
            optimize_1d=optimize_1d,
            lr_1d_factor=lr_1d_factor,
            betas_1d=check_pair(betas if betas_1d is None else betas_1d, "betas_1d"),
            caution=caution,
        )
        super().__init__(params, mars, defaults, **extras)

    @classmethod
    def _check_group(cls, group: Group, defaults: Mapping[str, Any], read: bool = False) -> None:
        super()._check_group(group, defaults, read)
        check_choice("mars_type", group["mars_type"], ("adamw", "lion"))
