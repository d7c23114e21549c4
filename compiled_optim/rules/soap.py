"""SOAP (Vyas et al., arXiv:2409.11321), as in nikhilvyas/SOAP: Adam in Shampoo's eigenbases."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from .axes import Axes
from .common import moments
from .step import Step

Matrices = Sequence[Tensor]


def soap(x: Step) -> Tensor:
    lr, (beta1, beta2), period = x.hyper("lr"), x.hyper("betas"), x.option("precondition_frequency")
    beta = torch.where(x.hyper("shampoo_beta") < 0, beta2, x.hyper("shampoo_beta"))
    t = x.state("step", "tensor", initial=-1.0) + 1  # the first call only finds the bases
    x.store(step=t)
    axes = _axes(x)
    C = [x.matrix_state(f"GG_{i}", [axes.sizes[i]] * 2) for i in axes.chosen]
    Q = [x.matrix_state(f"Q_{i}", [axes.sizes[i]] * 2) for i in axes.chosen]

    h = x.batched(partial(observe, axes), x.grad, Q, C, beta, into=C) if Q else x.grad
    m, v = moments(x, torch.where(t > 0, h, 0.0))
    u = m / (v.sqrt() + x.hyper("eps"))
    if Q:
        u = x.batched(partial(rotate_back, axes), u, Q)
        x.between_steps(eigenvectors, C, into=Q, when=lambda calls: calls == 1, shared=True)
        x.between_steps(
            partial(refresh, axes),
            "exp_avg",
            "exp_avg_sq",
            Q,
            C,
            into=["exp_avg", "exp_avg_sq", Q],
            when=lambda calls: calls > 1 and (calls - 1) % period == 0,
            shared=True,
        )
    if x.option("normalize_grads"):
        u = u / (x.mean(u * u).sqrt() + 1e-30)
    rate = lr * (1 - beta2**t).sqrt() / (1 - beta1**t) if x.option("correct_bias") else lr
    new = (x.weight - rate * u) * (1 - lr * x.hyper("weight_decay"))
    return torch.where(t > 0, new, x.weight)


def observe(axes: Axes, g: Tensor, Q: Matrices, C: Matrices, beta: Tensor) -> list[Tensor]:
    """h = rot(g), and Cᵢ ← β·Cᵢ + (1−β)·Gᵢ·Gᵢᵀ."""
    factors = [c.lerp_(gram, 1 - beta) for c, gram in zip(C, axes.grams(g), strict=True)]
    return [axes.multiply(g, Q), *factors]


def rotate_back(axes: Axes, u: Tensor, Q: Matrices) -> Tensor:
    return axes.multiply(u, [q.mT for q in Q])


def eigenvectors(C: Matrices) -> list[Tensor]:
    """Largest first."""
    shifted = (c + 1e-30 * torch.eye(c.shape[-1], dtype=c.dtype, device=c.device) for c in C)
    return [_eigh(c).flip(-1) for c in shifted]


def refresh(axes: Axes, m: Tensor, v: Tensor, Q: Matrices, C: Matrices) -> list[Tensor]:
    """One power iteration. m turns with the bases, while v only follows their new order."""
    bases, folded = [], axes.fold(v)
    for axis, q, c in zip(axes.chosen, Q, C, strict=True):
        power = c @ q
        order = (q * power).sum(1, keepdim=True).argsort(dim=-1, descending=True, stable=True)
        bases.append(torch.linalg.qr(power.gather(-1, order.expand_as(power))).Q)
        places = order.view(len(v), *[1] * (folded.ndim - 2), -1).movedim(-1, axis + 1)
        folded = folded.gather(axis + 1, places.expand_as(folded))
    return [axes.multiply(rotate_back(axes, m, Q), bases), axes.unfold(folded, v), *bases]


def _axes(x: Step) -> Axes:
    is_preconditioned = x.ndim > 1 or x.option("precondition_1d")
    longest = x.option("max_precond_dim")
    shape = x.shape if is_preconditioned else ()
    return Axes.of(
        shape, longest, x.option("merge_dims"), x.option("data_format") == "channels_last"
    )


def _eigh(matrices: Tensor) -> Tensor:
    try:
        return torch.linalg.eigh(matrices).eigenvectors
    except torch.linalg.LinAlgError:  # many equal eigenvalues can defeat it in float32
        return torch.linalg.eigh(matrices.double()).eigenvectors
