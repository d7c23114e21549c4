"""Adam on only the elements that a gradient lists, as torch.optim.SparseAdam documents it."""

import math

import torch

from tests.oracle.base import Loop, count


def listed(grad):
    if not grad.is_sparse:
        return torch.ones_like(grad, dtype=torch.bool)
    grad = grad.coalesce()
    mask = torch.zeros(grad.shape, dtype=torch.bool)
    mask[tuple(grad.indices())] = grad.indices().shape[1] > 0
    return mask


class SparseAdam(Loop):
    def __init__(self, params, **options):
        defaults = dict(lr=1e-3, betas=(0.9, 0.999), eps=1e-8, maximize=False)
        super().__init__(params, defaults, **options)

    def new_weight(self, p, g, state, group):
        (beta1, beta2), t, at = group["betas"], count(state), listed(p.grad)
        m, v = (state.setdefault(key, torch.zeros_like(p)) for key in ("exp_avg", "exp_avg_sq"))
        g, new = (-g if group["maximize"] else g)[at], p.clone()
        m[at] = beta1 * m[at] + (1 - beta1) * g
        v[at] = beta2 * v[at] + (1 - beta2) * g * g
        rate = group["lr"] * math.sqrt(1 - beta2**t) / (1 - beta1**t)
        new[at] -= rate * m[at] / (v[at].sqrt() + group["eps"])
        return new
