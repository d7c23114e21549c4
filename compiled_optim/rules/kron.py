"""PSGD (Li, arXiv:1512.04202) with a Kronecker product of triangular or diagonal factors.

The arguments and results are those of timm's Kron, which follows Evan Walters's kron_torch.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from .common import average, decay_rate, decayed
from .kron_schedule import schedule_for
from .step import MatrixState, Noise, Step
from .triangular import subtract_product, times, times_inverse, times_transposed

MEMORY_SAVE_MODES = (None, "one_diag", "smart_one_diag", "all_diag")
# For a batch, one factor for each dimension: triangular, `[batch, n, n]`, or a diagonal's numbers.
Factors = Sequence[Tensor]
_TINY = torch.finfo(torch.bfloat16).tiny
_BALANCING_CHANCE = 0.01


def kron(x: Step) -> Tensor:
    lr, momentum, t, p = x.hyper("lr"), x.hyper("momentum"), x.count(), x.weight
    m = average(x.state("momentum_buffer", dtype=x.option("mu_dtype")), x.grad, momentum)
    x.store(momentum_buffer=m)
    m = m * (1 / (1 - momentum**t))

    Q, dtype = _factors(x), x.option("precond_dtype")
    g, rate = m if x.option("momentum_into_precond_update") else x.grad, x.hyper("precond_lr")
    due = schedule_for(x.option("preconditioner_update_probability"))
    x.batched(refit, g, Q, rate, x.noise(), results=0, into=Q, dtype=dtype, when=due, shared=True)
    u = x.batched(precondition, m, Q, dtype=dtype)
    u = u * (1.1 / (x.mean(u * u).sqrt() + 1e-8)).clamp(max=1)

    decay = x.hyper("weight_decay")
    if x.option("stochastic_weight_decay"):
        decay = 2 * x.uniform("tensor") * decay
    if x.option("decoupled_decay"):
        return p * (1 - decay_rate(x) * decay) - lr * u
    return p - lr * decayed(u, p, decay)


def precondition(m: Tensor, Q: Factors) -> Tensor:
    """Qᵢᵀ·Qᵢ along each dimension."""
    return _along_each(
        m, Q, lambda rows, q: times(times_transposed(rows, q), q), lambda rows, q: rows * (q * q)
    )


def refit(g: Tensor, Q: Factors, rate: Tensor, noise: Noise) -> list[Tensor]:
    """A step down ‖Q·g‖² + ‖Q⁻ᵀ·v‖² for a normal probe v, whose minimum makes QᵀQ·g white."""
    probe = noise.normal(*g.shape[1:]).to(g.dtype)
    a = _along_each(g, Q, times_transposed, torch.mul)
    b = _along_each(probe, Q, times_inverse, torch.div)
    sizes, fitted = [q.shape[1] for q in Q], []
    for dim, q in enumerate(Q, 1):
        a_rows, b_rows = (_unfolded(each, sizes, dim) for each in (a, b))
        if q.ndim == 2:
            aa, bb = a_rows.square().sum(2), b_rows.square().sum(2)
            fitted.append(q - rate[:, 0] / ((aa + bb).amax(1, True) + _TINY) * (aa - bb) * q)
        else:
            aa, bb = a_rows @ a_rows.mT, b_rows @ b_rows.mT
            total = aa.add_(bb)  # in place, since new memory of this size is slow to get
            slope = torch.sub(total, bb, alpha=2, out=bb).triu_()
            slope *= rate / (_norm_from_below(total) + _TINY)
            fitted.append(subtract_product(q, slope))
    return _balanced(fitted, noise.uniform() < _BALANCING_CHANCE) if len(Q) > 1 else fitted


def _along_each(
    batch: Tensor,
    Q: Factors,
    triangular: Callable[[Tensor, Tensor], Tensor],
    diagonal: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """Apply each factor to the rows along its dimension. Each turn moves that one to the end."""
    rows = batch
    for q in Q:
        rows = rows.reshape(len(batch), q.shape[1], -1).mT
        rows = diagonal(rows, q[:, None]) if q.ndim == 2 else triangular(rows, q)
    return rows.reshape(batch.shape)


def _unfolded(batch: Tensor, sizes: Sequence[int], dim: int) -> Tensor:
    moved = batch.reshape(len(batch), *sizes).movedim(dim, 1)
    return moved.reshape(len(batch), moved.shape[1], -1)


def _norm_from_below(matrices: Tensor) -> Tensor:
    """A power iteration from the longest row of positive semi-definite matrices.

    It overwrites them. Their largest element lies on the diagonal.
    """
    largest = matrices.diagonal(dim1=1, dim2=2).amax(1).view(-1, 1, 1)
    unit = matrices.div_(torch.where(largest > 0, largest, 1))
    longest = _row_lengths(unit).argmax(1, keepdim=True)
    direction = unit.gather(1, longest.expand(-1, 1, unit.shape[2])) @ unit
    gain = _row_lengths(direction @ unit) / _row_lengths(direction)
    return torch.where(largest > 0, largest * gain, 0)


def _row_lengths(matrices: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrices, dim=2, keepdim=True)


def _balanced(Q: Factors, is_chosen: Tensor) -> list[Tensor]:
    """Give the factors equal sizes, lest they drift out of range. Their product stays the same."""
    diagonals = (q if q.ndim == 2 else q.diagonal(dim1=1, dim2=2) for q in Q)
    sizes = torch.stack([diagonal.abs().amax(1) for diagonal in diagonals])
    gains = torch.where(is_chosen, sizes.log().mean(0).exp() / sizes, 1)
    return [q.mul_(gain.view(-1, *[1] * (q.ndim - 1))) for q, gain in zip(Q, gains, strict=True)]


def _factors(x: Step) -> list[MatrixState]:
    """Together they start as `precond_init_scale` times the identity."""
    shape, dtype = _flattened(x), x.option("precond_dtype")
    sizes = shape or (1,)
    scale, diagonals = x.option("precond_init_scale") ** (1 / len(sizes)), _saving_memory(x, sizes)
    has_triangles = len(shape) >= x.option("min_ndim_triangular")
    factors = []
    for dim, n in enumerate(sizes):
        if has_triangles and 1 < n <= x.option("max_size_triangular") and dim not in diagonals:
            factors.append(x.matrix_state(f"Q_{dim}", (n, n), partial(_identity, scale), dtype))
        else:
            factors.append(x.matrix_state(f"Q_{dim}", (n,), scale, dtype))
    return factors


def _identity(scale: float, shape: Sequence[int]) -> Tensor:
    return scale * torch.eye(shape[0], dtype=torch.float64)


def _flattened(x: Step) -> tuple[int, ...]:
    shape = x.shape
    if not x.option("flatten"):
        return shape
    first, last = x.option("flatten_start_dim"), x.option("flatten_end_dim")
    joined = range(len(shape))[first : last + 1 or None]
    if not joined:
        return shape
    return (*shape[: joined.start], math.prod(shape[dim] for dim in joined), *shape[joined.stop :])


def _saving_memory(x: Step, sizes: Sequence[int]) -> Sequence[int]:
    """The dimensions that `memory_save_mode` makes diagonal."""
    mode, longest = x.option("memory_save_mode"), max(sizes)
    if mode == "all_diag":
        return range(len(sizes))
    tied = [dim for dim, size in enumerate(sizes) if size == longest]
    stands_out = len(tied) == 1 and len(sizes) > 1
    return tied[-1:] if mode == "one_diag" or (mode == "smart_one_diag" and stands_out) else ()
