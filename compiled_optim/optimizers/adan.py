from typing import ClassVar, Unpack

from torch.optim.optimizer import ParamsT

from compiled_optim.core.built_in import BuiltIn
from compiled_optim.core.keywords import Extras, Number
from compiled_optim.core.validation import FRACTION, Ranges, plain
from compiled_optim.rules.adan import adan


class Adan(BuiltIn):
    """Adan (Xie et al., arXiv:2208.06677), with the arguments and checkpoints of timm's.

    With δ the change of the gradient since the last update, which is 0 in the first:

        m ← β₁·m + (1−β₁)·g        d ← β₂·d + (1−β₂)·δ        v ← β₃·v + (1−β₃)·(g + β₂·δ)²
        u = (m/(1−β₁ᵗ) + β₂·d/(1−β₂ᵗ)) / (√(v/(1−β₃ᵗ)) + eps)
        p ← (p − lr·u) / (1 + lr·weight_decay)

    Quirk: t is the group's `step`, which also counts the steps in which a tensor has no gradient.

    Args:
        params: Parameters, named parameters or groups.
        lr: The learning rate.
        betas: β₁, β₂ and β₃.
        eps: Added to the denominator.
        weight_decay: Decoupled from the gradient.
        no_prox: Decay as AdamW does, p ← p·(1 − lr·weight_decay) − lr·u.
        caution: Use m only where it agrees with the gradient (arXiv:2411.16085).
        foreach: Changes nothing.
    """

    # After `restart_opt`, timm has the averages of a tensor that has never had a gradient.
    _optional_keys = ("neg_pre_grad",)
    _ranges: ClassVar[Ranges] = {"betas": [FRACTION] * 3}

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        betas: tuple[Number, Number, Number] = (0.98, 0.92, 0.99),
        eps: Number = 1e-8,
        weight_decay: Number = 0.0,
        no_prox: bool = False,
        caution: bool = False,
        foreach: bool | None = None,
        **extras: Unpack[Extras],
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=plain(betas),
            eps=eps,
            weight_decay=weight_decay,
            no_prox=no_prox,
            caution=caution,
            foreach=foreach,
        )
        super().__init__(params, adan, defaults, **extras)  # type: ignore[arg-type]

    def restart_opt(self) -> None:
        """Start the count and the three averages again, as the paper's restart condition does."""
        for group in self.param_groups:
            group["step"] = 0
            for entry in filter(None, map(self.state.get, group["params"])):
                for key, value in entry.items():
                    if key.startswith("exp_avg"):
                        value.zero_()
