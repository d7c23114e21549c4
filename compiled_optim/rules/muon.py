"""Muon (Jordan et al., kellerjordan.github.io/posts/muon), as torch.optim has it, and NorMuon
(Li et al., arXiv:2510.05491), as its authors' code has it.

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
_TINY = 1e-10


def muon(x: Step) -> Tensor:
    return _step(x, orthogonalized) if x.option("use_muon", True) else adam(x)


def normuon(x: Step) -> Tensor:
    return _step(x, _normalized) if x.option("use_muon", True) else adam(x)


def _step(x: Step, direction: Callable[[Step, Tensor, float, str], Tensor]) -> Tensor:
    lr, momentum, g = x.hyper("lr"), x.hyper("momentum"), descent_gradient(x)

    m = average(x.state("momentum_buffer"), g, momentum)
    x.store(momentum_buffer=m)
    u = average(m, g, momentum) if x.option("nesterov") else m
    scaling = x.option("adjust_lr_fn") or "original"
    u = direction(x, u, x.option("eps"), scaling)

    decay = where_decay_acts(x, lr * x.hyper("weight_decay"), u)
    return x.weight * (1 - decay) - lr * _whole_scale(x, scaling) * cautious(x, u, g)


def orthogonalized(
    x: Step, value: Tensor, eps: float = NS_EPS, scaling: str | None = None
) -> Tensor:
    """Blocks of rows come back times their `shape_factor`, which differs between them."""
    iteration, view = _iteration(x, eps), MatrixView.of(x.option, x.ndim)
    function = iteration if view.blocks == 1 else _InBlocks(iteration, view, scaling)
    return x.map_matrices(function, value, iteration.input_dtype, stack=view.is_stack, shared=True)


def _normalized(x: Step, value: Tensor, eps: float, scaling: str) -> Tensor:
    iteration, view = _iteration(x, eps), MatrixView.of(x.option, x.ndim)
    (rows, _), stack = view.sides(x.shape), x.shape[:1] if view.is_stack else ()
    v = x.matrix_state("second_momentum_buffer", (*stack, rows, 1))
    function = _ByNeuron(iteration, view, None if view.blocks == 1 else scaling)
    options: Any = dict(dtype=iteration.input_dtype, stack=view.is_stack, shared=True)
    return x.batched(function, value, v, x.hyper("beta2"), into=v, **options)


def _iteration(x: Step, eps: float) -> NewtonSchulz:
    # A device with no arithmetic in bf16 takes several times as long to imitate it.
    dtype = x.option("ns_dtype") or (torch.bfloat16 if x.has_bf16 else torch.float32)
    table = x.option("ns_coefficients", NS_COEFFICIENTS), x.option("ns_steps", NS_STEPS)
    return NewtonSchulz.of(*table, x.option("ns_norm_factor"), eps, dtype)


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


@dataclass(frozen=True)
class _ByNeuron:
    """v ← β₂·v + (1−β₂)·(each row's mean of O²),   N = O / √v,   and then N·‖O‖/‖N‖."""

    iteration: NewtonSchulz
    view: MatrixView
    scaling: str | None

    def __call__(self, values: Tensor, state: Tensor, beta2: Tensor) -> tuple[Tensor, Tensor]:
        matrices, split = values.flatten(2), self.view.split
        for blocks, v in zip(split(self.view.upright(matrices)), split(state), strict=True):
            o = self.iteration(blocks.flatten(0, 1)).view(blocks.shape)
            norms = torch.linalg.vector_norm(o, dim=3, keepdim=True, dtype=_wider(o, v)).to(v.dtype)
            v.lerp_(norms.square() / o.shape[3], 1 - beta2[..., None])
            gains = 1 / (v.sqrt() + _TINY)
            gains *= _norm(norms) / (_norm(norms * gains) + _TINY)
            if self.scaling:
                gains *= shape_factor(self.scaling, *o.shape[2:])
            torch.mul(o, gains, out=blocks)
        return matrices.view(values.shape), state


def _wider(one: Tensor, other: Tensor) -> torch.dtype:
    return torch.promote_types(one.dtype, other.dtype)


def _norm(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=2, keepdim=True)
