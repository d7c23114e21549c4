from typing import ClassVar, Unpack

from torch.optim.optimizer import ParamsT

from compiled_optim.core.built_in import BuiltIn
from compiled_optim.core.keywords import Extras, Number
from compiled_optim.core.validation import FRACTION, NON_NEGATIVE, Ranges, plain
from compiled_optim.rules.ademamix import ademamix


class AdEMAMix(BuiltIn):
    """AdEMAMix (Pagliardini et al., arXiv:2409.03137), with the arguments of apple/ml-ademamix.

    It is AdamW with a second momentum z, which remembers thousands of steps:

        m ← β₁·m + (1−β₁)·g        z ← β₃·z + (1−β₃)·g        v ← β₂·v + (1−β₂)·g²
        p ← p − lr·((m/(1−β₁ᵗ) + alpha·z) / (√(v/(1−β₂ᵗ)) + eps) + weight_decay·p)

    Args:
        params: Parameters, named parameters or groups.
        lr: The learning rate.
        betas: β₁, β₂ and β₃.
        alpha: The weight of the slow momentum.
        beta3_warmup: The steps over which z's half-life grows linearly, from m's to that of β₃.
        alpha_warmup: The steps over which alpha grows linearly from 0. The authors set both
            warm-ups to the length of the run. None or 0 means none.
        eps: Added to the denominator.
        weight_decay: Decoupled from the gradient, as in AdamW.
    """

    # At β₁ = 0 the authors' checkpoints have None for it.
    _optional_keys = ("exp_avg_fast",)
    _ranges: ClassVar[Ranges] = {
        "betas": [FRACTION] * 3,
        **dict.fromkeys(("alpha", "beta3_warmup", "alpha_warmup"), NON_NEGATIVE),
    }

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        betas: tuple[Number, Number, Number] = (0.9, 0.999, 0.9999),
        alpha: Number = 2.0,
        beta3_warmup: int | None = None,
        alpha_warmup: int | None = None,
        eps: Number = 1e-8,
        weight_decay: Number = 0,
        **extras: Unpack[Extras],
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=plain(betas),
            alpha=alpha,
            beta3_warmup=beta3_warmup,
            alpha_warmup=alpha_warmup,
            eps=eps,
            weight_decay=weight_decay,
        )
        super().__init__(params, ademamix, defaults, **extras)
