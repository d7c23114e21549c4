from typing import Any, Unpack

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from compiled_optim._torch import private
from compiled_optim.core.base import Closure, evaluate
from compiled_optim.core.built_in import BuiltIn
from compiled_optim.core.keywords import Extras, Number
from compiled_optim.core.validation import check_pair
from compiled_optim.rules.rescale_adam import rescale_adam


class RescaleAdam(BuiltIn):
    """Learns one scale α for each tensor by Adam, and keeps its direction.

    From GradInit (Zhu et al., arXiv:2102.08098), as in kayuksel/genmeta-vs-nevergrad, whose
    checkpoints load. Run it for some tens of steps before training, on an objective such as the
    gradient's norm. α starts at 1, and n₀ is ‖p‖ at the first gradient.

        d = ⟨g, p⟩·n₀ / ‖p‖        α ← max(α − Adam's step on d, min_scale)
        p ← p·α·n₀ / ‖p‖

    The state is `alpha`, `init_norm`, `cons_step`, `cons_exp_avg` and `exp_avg_sq`.
    `step(is_constraint=False)` takes GradInit's other branch, which has its own `step` and
    `exp_avg`. The branches share `exp_avg_sq`, corrected by the sum of both counts.

    Quirk: a tensor with n₀ = 0 or ‖p‖ = 0 is left out, so a scale that reaches 0 stays there.
    Departure: `amsgrad=True` works; the original ignores it.

    Args:
        params: Parameters, named parameters or groups.
        lr: The learning rate.
        betas: Adam's β₁ and β₂.
        eps: Added to Adam's denominator.
        min_scale: The least α. Set it to 0.01 for weights.
        grad_clip: If it is positive, d is clamped to ±grad_clip.
        amsgrad: Divide by the largest second moment so far, `max_exp_avg_sq`.
    """

    _optional_keys = ("max_exp_avg_sq", "step", "exp_avg")

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: Number = 1e-8,
        min_scale: Number = 0,
        grad_clip: Number = 0,
        amsgrad: bool = False,
        **extras: Unpack[Extras],
    ) -> None:
        defaults = dict(lr=lr, betas=check_pair(betas), eps=eps, amsgrad=amsgrad)
        limits = dict(min_scale=min_scale, grad_clip=grad_clip)
        super().__init__(params, rescale_adam, {**defaults, **limits}, **extras)

    @private.untraced
    def step(self, closure: Closure | None = None, is_constraint: bool | Tensor = True) -> Any:
        """`is_constraint` chooses between GradInit's two branches, each with its own momentum."""
        loss = evaluate(closure)
        self._update(is_constraint=is_constraint)
        return loss


class Scale(nn.Module):
    """Multiplies by one learnt number, initially 1. From GradInit, for `RescaleAdam`."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight


class Bias(nn.Module):
    """Adds one learnt number, initially 0. From GradInit, for `RescaleAdam`."""

    def __init__(self) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.bias


def get_ordered_params(net: nn.Module) -> list[nn.Parameter]:
    """The parameters of every `nn.Linear`, `Scale` and `Bias`. From GradInit, for `RescaleAdam`.

    Args:
        net: The model. The result is in the order of `net.modules()`.
    """
    layers = (layer for layer in net.modules() if isinstance(layer, nn.Linear | Scale | Bias))
    found = (getattr(layer, name, None) for layer in layers for name in ("weight", "bias"))
    return list(dict.fromkeys(param for param in found if param is not None))
