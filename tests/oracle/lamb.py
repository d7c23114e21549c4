"""LAMB, with and without idle rows."""

import math

import torch

from tests.oracle.base import Loop, average, count, norm, with_caution


def active_elements(g):
    """True throughout each slice along the last dimension that holds a non-zero gradient."""
    if g.dim() == 0:
        return g != 0
    return (g != 0).any(dim=-1, keepdim=True).expand_as(g)


class SparseLamb(Loop):
    def __init__(
        self,
        params,
        lr=1e-3,
        betas=(0.9, 0.999),
        eps=1e-6,
        weight_decay=0,
        clamp_value=10,
        adam=False,
        debias=False,
        sparse=False,
        idle_rows="reset",
        **extras,
    ):
        defaults = dict(
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            clamp_value=clamp_value,
            adam=adam,
            debias=debias,
            sparse=sparse,
            idle_rows=idle_rows,
            caution=False,
        )
        super().__init__(params, defaults, **extras)

    def new_weight(self, p, g, state, group):
        beta1, beta2 = group["betas"]
        t = count(state)
        everywhere = torch.ones_like(p, dtype=torch.bool)
        active = active_elements(g) if group["sparse"] else everywhere
        freeze = group["idle_rows"] == "freeze"

        for key, beta, value in (("exp_avg", beta1, g), ("exp_avg_sq", beta2, g * g)):
            when_idle = state.get(key, 0.0) if freeze else 0.0
            state[key] = torch.where(active, average(state, key, beta, value), when_idle)
        u = state["exp_avg"] / (state["exp_avg_sq"].sqrt() + group["eps"])
        u = with_caution(u, g, group) + group["weight_decay"] * p

        measured = active if freeze else everywhere
        w = state["weight_norm"] = min(norm(p[measured]), group["clamp_value"])
        u_norm = state["adam_norm"] = norm(u[measured])
        r = state["trust_ratio"] = w / u_norm if w != 0 and u_norm != 0 else 1.0

        rate = group["lr"] if group["adam"] else group["lr"] * r
        if group["debias"]:
            rate *= math.sqrt(1 - beta2**t) / (1 - beta1**t)
        return torch.where(active, p - rate * u, p)


class Lamb(SparseLamb):
    def __init__(self, params, **options):
        super().__init__(params, sparse=False, idle_rows="reset", **options)
