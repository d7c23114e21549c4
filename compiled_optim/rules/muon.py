"""Muon (Jordan et al., kellerjordan.github.io/posts/muon), as torch.optim has it.

"match_rms_adamw" is the scaling of Liu et al., arXiv:2502.16982, and "spectral_unclamped" that of
Bernstein's "Deriving Muon".
"""

from functools import partial

import torch
from torch import Tensor

from .adam import adam
from .common import average
from .step import Step

NS_COEFFICIENTS, NS_STEPS, NS_EPS = (3.4445, -4.7750, 2.0315), 5, 1e-7


def muon(x: Step) -> Tensor:
    if not x.option("use_muon", True):
        return adam(x)
    lr, momentum = x.hyper("lr"), x.hyper("momentum")

    m = average(x.state("momentum_buffer"), x.grad, momentum)
    x.store(momentum_buffer=m)
    u = orthogonalized(
        x, average(m, x.grad, momentum) if x.option("nesterov") else m, x.option("eps")
    )

    is_stack = x.ndim == 3
    rows = x.size("matrix_column" if is_stack else "column")
    columns = x.size("row" if is_stack else "slice")
    if x.option("adjust_lr_fn") == "match_rms_adamw":
        scale = 0.2 * torch.maximum(rows, columns).sqrt()
    elif x.option("adjust_lr_fn") == "spectral_unclamped":
        scale = (rows / columns).sqrt()
    else:
        scale = (rows / columns).clamp(min=1).sqrt()
    return x.weight * (1 - lr * x.hyper("weight_decay")) - lr * scale * u


def orthogonalized(x: Step, value: Tensor, eps: float = NS_EPS) -> Tensor:
    coefficients, steps = (
        x.option("ns_coefficients", NS_COEFFICIENTS),
        x.option("ns_steps", NS_STEPS),
    )
    iteration = partial(newton_schulz, coefficients=coefficients, steps=steps, eps=eps)
    return x.map_matrices(iteration, value, x.option("ns_dtype") or _fastest_dtype(x))


def _fastest_dtype(x: Step) -> torch.dtype:
    """A device with no arithmetic in bf16 takes several times as long to imitate it."""
    return torch.bfloat16 if x.has_bf16 else torch.float32


def newton_schulz(
    matrices: Tensor, coefficients: tuple[float, float, float], steps: int, eps: float
) -> Tensor:
    """X ← a·X + (b·A + c·A²)·X, with A = X·Xᵀ, from X of norm 1. A tall X takes A = Xᵀ·X."""
    (a, b, c), (count, rows, columns) = coefficients, matrices.shape
    is_tall, side = rows > columns, min(rows, columns)
    x = matrices.contiguous()
    x /= torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_(min=eps)
    # A lies in the memory of the next X, so only two temporaries are needed.
    spare, polynomial = torch.empty_like(x), x.new_empty(count, side, side)
    for _ in range(steps):
        gram = spare.view(-1)[: polynomial.numel()].view_as(polynomial)
        torch.bmm(*((x.mT, x) if is_tall else (x, x.mT)), out=gram)
        torch.baddbmm(gram, gram, gram, beta=b, alpha=c, out=polynomial)
        torch.baddbmm(x, *((x, polynomial) if is_tall else (polynomial, x)), beta=a, out=spare)
        x, spare = spare, x
    return x
