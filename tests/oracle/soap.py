"""SOAP for one tensor at a time, with the first moment kept unrotated."""

import math

import torch

from tests.oracle.base import Loop, average


def rotated(x, bases, back=False):
    for dim, q in bases.items():
        x = torch.tensordot(x, q.T if back else q, ([dim], [0])).movedim(-1, dim)
    return x


class SOAP(Loop):
    def __init__(self, params, **options):
        defaults = dict(lr=3e-3, betas=(0.95, 0.95), shampoo_beta=-1, eps=1e-8, weight_decay=0.01)
        defaults |= dict(precondition_frequency=10, max_precond_dim=10000, precondition_1d=False)
        defaults |= dict(normalize_grads=False, correct_bias=True)
        super().__init__(params, defaults, **options)
        # What depends on the signs of eigenvectors, and so cannot be compared.
        self.hidden = {}

    def new_weight(self, p, g, state, group):
        (beta1, beta2), lr = group["betas"], group["lr"]
        t = state["step"] = state.get("step", -1) + 1
        own = self.hidden[p] = self.hidden[p] if t else {"Q": {}}
        bases, beta = own["Q"], beta2 if group["shampoo_beta"] < 0 else group["shampoo_beta"]
        new = p
        if t and p.numel():
            m = rotated(average(own, "m", beta1, g), bases)
            v = average(state, "exp_avg_sq", beta2, rotated(g, bases) ** 2)
            u = rotated(m / (v.sqrt() + group["eps"]), bases, back=True)
            u = u / (u.square().mean().sqrt() + 1e-30) if group["normalize_grads"] else u
            c = math.sqrt(1 - beta2**t) / (1 - beta1**t) if group["correct_bias"] else 1
            new = (p - lr * c * u) * (1 - lr * group["weight_decay"])

        for dim, size in enumerate(p.shape if p.dim() > 1 or group["precondition_1d"] else ()):
            if size > group["max_precond_dim"] or not p.numel():
                continue
            rows = g.movedim(dim, 0).reshape(size, -1)
            factor = average(state, f"GG_{dim}", beta, rows @ rows.T)
            if not t:
                bases[dim] = torch.linalg.eigh(factor).eigenvectors.flip(1)
            elif t % group["precondition_frequency"] == 0:
                q = bases[dim]
                order = (q.T @ factor @ q).diagonal().argsort(descending=True)
                state["exp_avg_sq"] = state["exp_avg_sq"].index_select(dim, order)
                bases[dim] = torch.linalg.qr(factor @ q[:, order]).Q
        return new
