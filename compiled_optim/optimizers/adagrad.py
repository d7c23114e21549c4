from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._torch import private
from ..rules.adagrad import adagrad, delta_adagrad
from ..runtime import Group, SparseSupport, is_zero
from .base import Closure, evaluate
from .built_in import BuiltIn
from .rule_optimizer import Extras, Number, RuleOptimizer


class Adagrad(BuiltIn, torch.optim.Adagrad):
    """torch.optim.Adagrad (Duchi et al., 2011), with the keywords of `RuleOptimizer`.

        S ← S + g²        p ← p − lr / (1 + (t−1)·lr_decay) · g / (√S + eps)

    `foreach` and `capturable` change nothing. `fused` takes the scale of a GradScaler, as in torch.
    Gradients may be sparse.
    """

    _allow_complex = True

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-2,
        lr_decay: Number = 0,
        weight_decay: Number = 0,
        initial_accumulator_value: float = 0,
        eps: Number = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        capturable: bool = False,
        **extras: Unpack[Extras],
    ) -> None:
        numbers = _numbers(lr, lr_decay, weight_decay, initial_accumulator_value, eps)
        options = dict(foreach=foreach, maximize=maximize, differentiable=differentiable)
        super().__init__(params, adagrad, {**numbers, **options, "fused": fused}, **extras)
        self._fill_state()

    @staticmethod
    def _sparse_support(group: Group) -> SparseSupport:
        return "rows" if is_zero(group["weight_decay"]) else "dense"


class DeltaAdaGrad(RuleOptimizer):
    """Adagrad with its rate scaled by the change of the loss, from yxhong-tw/DeltaAdaGrad.

        qᵢ = ‖gᵢ‖ / (1 + loss − previous loss) / Σ Sᵢ
        k = clamp(mean of qᵢ over the group, 0.001, 0.1), which multiplies lr

    It takes the keywords of `RuleOptimizer`.
    """

    _takes_loss = True
    _optional_keys = ("previous_loss",)

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-2,
        lr_decay: Number = 0,
        weight_decay: Number = 0,
        initial_accumulator_value: float = 0,
        eps: Number = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        **extras: Unpack[Extras],
    ) -> None:
        numbers = _numbers(lr, lr_decay, weight_decay, initial_accumulator_value, eps)
        options = dict(foreach=foreach, maximize=maximize, differentiable=differentiable)
        super().__init__(params, delta_adagrad, {**numbers, **options}, **extras)
        # torch.distributed.checkpoint restores only the keys that are there already.
        self.param_groups[0].setdefault("previous_loss", 0.0)
        self._fill_state()

    @private.untraced
    def step(self, closure: Closure | None = None, loss: Number | None = None) -> Any:
        """Step on the closure's loss, or else on `loss`, and return it."""
        if closure is not None and not callable(closure):
            raise TypeError("the first argument of step is a closure: write step(loss=loss)")
        if (evaluated := evaluate(closure)) is not None:
            loss = evaluated
        if loss is None:
            raise ValueError("DeltaAdaGrad needs the loss: call step(closure) or step(loss=loss)")
        if isinstance(loss, Tensor) and loss.numel() != 1:
            raise ValueError(f"the loss must have one element, but has shape {tuple(loss.shape)}")
        self._update(loss=private.local_shard(loss) if isinstance(loss, Tensor) else float(loss))
        return loss


def _numbers(*values: Number) -> dict[str, Any]:
    names = ("lr", "lr_decay", "weight_decay", "initial_accumulator_value", "eps")
    return dict(zip(names, values, strict=True))
