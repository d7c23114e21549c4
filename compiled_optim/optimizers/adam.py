from collections.abc import Mapping
from typing import Any, Unpack

import torch
from torch.optim.optimizer import ParamsT

from compiled_optim.checkpoints import bitsandbytes
from compiled_optim.core.built_in import BuiltIn, caution_option
from compiled_optim.core.keywords import Extras, Number
from compiled_optim.core.validation import check_pair
from compiled_optim.engine.groups import Group
from compiled_optim.rules.adam import adam


class Adam(BuiltIn, torch.optim.Adam):
    """torch.optim.Adam (Kingma and Ba, arXiv:1412.6980).

        m ← β₁·m + (1−β₁)·g        v ← β₂·v + (1−β₂)·g²
        p ← p − lr·m/(1−β₁ᵗ) / (√(v/(1−β₂ᵗ)) + eps)

    `caution` (Liang et al., as in timm) leaves out the elements whose update u disagrees in sign
    with their gradient, and scales up the rest. It costs one more pass, and does not mask the
    decay.

        mask = (u·g > 0)        u ← u·mask / max(mean(mask), 0.001)

    Args:
        params: Parameters, named parameters or groups.
        lr: The learning rate.
        betas: β₁ and β₂.
        eps: Added to the denominator.
        weight_decay: Adds weight_decay·p to the gradient.
        amsgrad: Divide by the largest v so far.
        maximize: Ascend the gradient.
        decoupled_weight_decay: Decay the weight itself, as `AdamW` does.
        caution: Move only the elements whose m agrees with their gradient (arXiv:2411.16085).
        cautious_decay: Decay only where the update also moves the weight towards 0
            (arXiv:2510.12402). The decay must be decoupled.
        fused: Take the scale of a GradScaler inside the step, as in torch.
        foreach: Changes nothing.
        capturable: Changes nothing: every step can be captured.
        differentiable: Must be False.
    """

    _allow_complex = True

    @classmethod
    def _check_group(cls, group: Group, defaults: Mapping[str, Any], read: bool = False) -> None:
        super()._check_group(group, defaults, read)
        if group.get("cautious_decay") and not group.get("decoupled_weight_decay"):
            raise ValueError("cautious_decay needs AdamW, or decoupled_weight_decay=True")

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: Number = 1e-8,
        weight_decay: Number = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        caution: bool = False,
        cautious_decay: bool = False,
        **extras: Unpack[Extras],
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=check_pair(betas),
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=decoupled_weight_decay,
            **caution_option(caution, cautious_decay),
        )
        super().__init__(params, adam, defaults, **extras)

    def _translated(self, state_dict: Mapping[str, Any]) -> Mapping[str, Any]:
        return bitsandbytes.translated(state_dict)


class AdamW(Adam, torch.optim.AdamW):
    """torch.optim.AdamW (Loshchilov and Hutter, arXiv:1711.05101).

        m ← β₁·m + (1−β₁)·g        v ← β₂·v + (1−β₂)·g²
        p ← p·(1 − lr·weight_decay) − lr·m/(1−β₁ᵗ) / (√(v/(1−β₂ᵗ)) + eps)

    Args:
        params: Parameters, named parameters or groups.
        lr: The learning rate.
        betas: The rates of the averages of the gradient and of its square.
        eps: Added to the denominator.
        weight_decay: The share of the weight that a step takes away, over lr.
        amsgrad: Divide by the largest second moment so far.
        maximize: Ascend the gradient.
        caution: Move only the elements whose momentum agrees with their gradient
            (arXiv:2411.16085).
        cautious_decay: Decay only where the update also moves the weight towards 0
            (arXiv:2510.12402).
        fused: Take the scale of a GradScaler inside the step, as in torch.
        foreach: Changes nothing.
        capturable: Changes nothing: every step can be captured.
        differentiable: Must be False.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: Number = 1e-8,
        weight_decay: Number = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        caution: bool = False,
        cautious_decay: bool = False,
        **extras: Unpack[Extras],
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
            caution=caution,
            cautious_decay=cautious_decay,
            **extras,
        )

    def _translated(self, state_dict: Mapping[str, Any]) -> Mapping[str, Any]:
        # As in torch, a checkpoint of Adam does not turn AdamW's decay into Adam's.
        groups = [{**g, "decoupled_weight_decay": True} for g in state_dict["param_groups"]]
        return {**super()._translated(state_dict), "param_groups": groups}
