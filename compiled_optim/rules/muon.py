"""Muon (Jordan et al., kellerjordan.github.io/posts/muon), as torch.optim has it.

"match_rms_adamw" is the scaling of Liu et al., arXiv:2502.16982, and "spectral_unclamped" that of
Bernstein's "Deriving Muon".
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .adam import adam
from .common import average, cautious, descent_gradient, where_decay_acts
from .matrix_view import MatrixView
from .newton_schulz import NS_COEFFICIENTS, NS_EPS, NS_STEPS, NewtonSchulz
from .step import Step

SCALINGS = (None, "original", "match_rms_adamw", "spectral_unclamped")


def muon(x: Step) -> Tensor:
    if not x.option("use_muon", True):
        return adam(x)
    lr, momentum, g = x.hyper("lr"), x.hyper("momentum"), descent_gradient(x)

    m = average(x.state("momentum_buffer"), g, momentum)
    x.store(momentum_buffer=m)
    u = average(m, g, momentum) if x.option("nesterov") else m
    scaling = x.option("adjust_lr_fn") or "original"
    u = orthogonalized(x, u, x.option("eps"), scaling)

    decay = where_decay_acts(x, lr * x.hyper("weight_decay"), u)
    return x.weight * (1 - decay) - lr * _whole_scale(x, scaling) * cautious(x, u, g)


def orthogonalized(
    x: Step, value: Tensor, eps: float = NS_EPS, scaling: str | None = None
) -> Tensor:
    """Blocks of rows come back times their `shape_factor`, which differs between them."""
    # A device with no arithmetic in bf16 takes several times as long to imitate it.
    dtype = x.option("ns_dtype") or (torch.bfloat16 if x.has_bf16 else torch.float32)
    table = x.option("ns_coefficients", NS_COEFFICIENTS), x.option("ns_steps", NS_STEPS)
    iteration = NewtonSchulz.of(*table, x.option("ns_norm_factor"), eps, dtype)
    view = MatrixView.of(x.option, x.ndim)
    function = iteration if view.blocks == 1 else _InBlocks(iteration, view, scaling)
    return x.map_matrices(function, value, iteration.input_dtype, stack=view.is_stack)


def shape_factor(scaling: str, rows: Any, columns: Any, larger: Callable[..., Any] = max) -> Any:
    if scaling == "match_rms_adamw":
        return 0.2 * larger(rows, columns) ** 0.5
    return ((rows if scaling == "spectral_unclamped" else larger(rows, columns)) / columns) ** 0.5


def _whole_scale(x: Step, scaling: str) -> Any:
    """The shape factor of an unsplit matrix. As a tensor, it lets all shapes share one kernel."""
    view = MatrixView.of(x.option, x.ndim)
    if view.blocks != 1:
        return 1
    sides = [x.size("matrix_column"), x.size("row")]
    sides = sides if view.is_stack else [x.size("column"), x.size("slice")]
    rows, columns = reversed(sides) if view.is_transposed else sides
    return shape_factor(scaling, rows, columns, torch.maximum)


@dataclass(frozen=True)
class _InBlocks:
    iteration: NewtonSchulz
    view: MatrixView
    scaling: str | None

    def __call__(self, matrices: Tensor) -> Tensor:
        for blocks in self.view.split(self.view.upright(matrices)):
            factor = shape_factor(self.scaling, *blocks.shape[2:]) if self.scaling else 1
            result = self.iteration(blocks.flatten(0, 1)).view(blocks.shape)
            blocks.copy_(result.to(blocks.dtype).mul_(factor))
        return matrices
