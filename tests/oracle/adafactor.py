"""Adafactor as torch.optim documents it, with the factored estimate as an outer product."""

import math

import torch

from tests.oracle.base import Loop, average, count, norm


def rms(x):
    return norm(x) / math.sqrt(max(1, x.numel()))


class Adafactor(Loop):
    def __init__(self, params, **options):
        defaults = dict(lr=1e-2, beta2_decay=-0.8, eps=(None, 1e-3), d=1.0, weight_decay=0)
        super().__init__(params, defaults | dict(maximize=False), **options)

    def new_weight(self, p, g, state, group):
        (floor, least_scale), t = group["eps"], count(state)
        floor = torch.finfo(p.dtype).eps if floor is None else floor
        beta, g = 1 - t ** group["beta2_decay"], -g if group["maximize"] else g
        if p.dim() < 2:
            v = average(state, "variance", beta, g * g)
        else:
            # The mean of no elements is taken as 0.
            rows = average(state, "row_var", beta, (g * g).mean(-1, keepdim=True).nan_to_num())
            columns = average(state, "col_var", beta, (g * g).mean(-2, keepdim=True).nan_to_num())
            v = rows @ columns / rows.mean(-2, keepdim=True).clamp(min=floor)
        u = g / v.sqrt().clamp(min=floor)
        size = max(least_scale, rms(p)) * min(group["lr"], 1 / math.sqrt(t))
        return p * (1 - group["lr"] * group["weight_decay"]) - size * u / max(
            1, rms(u) / group["d"]
        )
