from typing import Any, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from compiled_optim._torch import private
from compiled_optim.core.base import Closure, evaluate
from compiled_optim.core.built_in import BuiltIn
from compiled_optim.core.keywords import Extras, Number
from compiled_optim.core.rule_optimizer import RuleOptimizer
from compiled_optim.engine.groups import Group, is_zero
from compiled_optim.engine.inputs import SparseSupport
from compiled_optim.rules.adagrad import adagrad, delta_adagrad


class Adagrad(BuiltIn, torch.optim.Adagrad):
    """torch.optim.Adagrad (Duchi, Hazan and Singer, JMLR 12, 2011).

        S ← S + g²        p ← p − lr / (1 + (t−1)·lr_decay) · g / (√S + eps)

    It takes sparse COO gradients. Without decay, a large table then costs time only for the rows
    that are listed. As in torch, the constructor fills the state, of frozen parameters too.

    Departure: a group's own `initial_accumulator_value` is used; torch ignores it.

    Args:
        params: Parameters, named parameters or groups.
        lr: The learning rate.
        lr_decay: How fast the rate falls with t.
        weight_decay: Adds weight_decay·p to the gradient.
        initial_accumulator_value: The first value of S.
        eps: Added to the denominator.
        foreach: Changes nothing.
        maximize: Ascend the gradient.
        differentiable: Must be False.
        fused: Take the scale of a GradScaler inside the step, as in torch.
        capturable: Changes nothing: every step can be captured.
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
        self._engine.fill_state(self._inputs({}))

    @staticmethod
    def _sparse_support(group: Group) -> SparseSupport:
        return "rows" if is_zero(group["weight_decay"]) else "dense"


class DeltaAdaGrad(RuleOptimizer):
    """Adagrad with its rate scaled by the change of the loss, from yxhong-tw/DeltaAdaGrad.

        Δ = loss − previous loss        (the previous loss is 0 before the first step)
        qᵢ = ‖gᵢ‖ / (1 + Δ) / ΣSᵢ       (with S before this update; no division by a ΣSᵢ of 0)
        k = the mean of qᵢ over the group's tensors with a gradient, clamped to [0.001, 0.1]

    It then steps as `Adagrad` at the rate k·lr. Here g includes `maximize` and `weight_decay`. Call
    `step(closure)` or `step(loss=loss)`, and under Accelerate `step(loss.detach)`. The loss is not
    reduced over ranks, so give each the same one. The original's checkpoints load; they hold no
    previous loss, so the next step takes that as 0.

    Departures: it runs on the CPU without `foreach=True`; the loss stays on its device, and may be
    a float; checkpoints hold the previous loss; `add_param_group` works; the mean spans dtypes; a
    zero gradient gives qᵢ = 0 even at Δ = −1, where any other gives k = 0.1.

    Args:
        params: Parameters, named parameters or groups.
        lr: The learning rate.
        lr_decay: How fast the rate falls with t.
        weight_decay: Adds weight_decay·p to the gradient.
        initial_accumulator_value: The first value of S.
        eps: Added to the denominator.
        foreach: Changes nothing.
        maximize: Ascend the gradient.
        differentiable: Must be False.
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
        self._engine.fill_state(self._inputs({}))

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
