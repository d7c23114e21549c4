from collections.abc import Mapping
from typing import Any, ClassVar, Unpack

from torch.optim.optimizer import ParamsT

from compiled_optim.core.built_in import BuiltIn
from compiled_optim.core.corrected_decay import peak_lr
from compiled_optim.core.keywords import Extras, Number
from compiled_optim.core.validation import ANY, check_pair
from compiled_optim.engine.groups import Group
from compiled_optim.rules.adopt import adopt


class ADOPT(BuiltIn):
    """ADOPT (Taniguchi et al., arXiv:2411.02853), with the arguments and checkpoints of timm's.

    It normalises the gradient by the squares of earlier ones, and only then averages it:

        u = g / max(√v, eps), clipped to ±(t−1)^clip_exp
        m ← β₁·m + (1−β₁)·u        p ← p − lr·m        v ← β₂·v + (1−β₂)·g²

    A tensor's first update only sets v to g², and moves nothing.

    Args:
        params: Parameters, named parameters or groups.
        lr: The learning rate.
        betas: β₁ and β₂.
        eps: The least value of √v.
        clip_exp: The exponent of the limit on u. None means no limit.
        weight_decay: Adds weight_decay·p to the gradient.
        decoupled: Instead shrink the weight by lr·weight_decay, as AdamW does.
        corrected_weight_decay: With `decoupled`, put lr² over the constructor's lr in the place of
            that lr (Defazio, arXiv:2506.02285). The groups keep it as `max_lr_snapshot`.
        caution: Move only the elements whose update agrees with their gradient (arXiv:2411.16085).
        foreach: Changes nothing.
        maximize: Climb the objective.
        capturable: Changes nothing: every step can be captured.
        differentiable: Must be False.
    """

    _allow_complex: ClassVar[bool] = True
    _optional_keys = ("max_lr_snapshot",)

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.9999),
        eps: Number = 1e-6,
        clip_exp: float | None = 0.333,
        weight_decay: Number = 0.0,
        decoupled: bool = False,
        corrected_weight_decay: bool = False,
        *,
        caution: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **extras: Unpack[Extras],
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=check_pair(betas),
            eps=eps,
            weight_decay=weight_decay,
            clip_exp=clip_exp,
            decoupled=decoupled,
            corrected_weight_decay=corrected_weight_decay,
            max_lr_snapshot=peak_lr(lr, corrected_weight_decay),
            caution=caution,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
        )
        super().__init__(params, adopt, defaults, **extras)

    @classmethod
    def _check_group(cls, group: Group, defaults: Mapping[str, Any], read: bool = False) -> None:
        # Any group may have None for it, whatever the constructor got.
        super()._check_group(group, {**defaults, "clip_exp": None}, read)
        if group.get("clip_exp") is not None:
            ANY.check("clip_exp", group["clip_exp"], read)

    def _translated(self, state_dict: Mapping[str, Any]) -> Mapping[str, Any]:
        """timm's first releases had no limit, and timm continues their checkpoints without one."""
        groups = [
            {"clip_exp": None, **group} if "decoupled" in group else group
            for group in state_dict["param_groups"]
        ]
        return {**state_dict, "param_groups": groups}
