"""Muon, with the iteration applied to singular values, where the package multiplies matrices."""

import math

import torch

from tests.oracle.base import Loop, average, norm
from tests.oracle.classic import Adam


def orthogonalized(matrix, group):
    left, s, right = torch.linalg.svd(matrix, full_matrices=False)
    (a, b, c), s = group["ns_coefficients"], s / max(norm(matrix), group["eps"])
    for _ in range(group["ns_steps"]):
        s = a * s + b * s**3 + c * s**5
    return left * s @ right


def adjustment(rows, columns, name):
    if name == "match_rms_adamw":
        return 0.2 * math.sqrt(max(rows, columns))
    return math.sqrt(max(1, rows / columns))


class Muon(Loop):
    more = ()

    def __init__(self, params, **options):
        defaults = dict(lr=1e-3, weight_decay=0.1, momentum=0.95, nesterov=True, eps=1e-7)
        defaults |= dict(ns_coefficients=(3.4445, -4.775, 2.0315), ns_steps=5, adjust_lr_fn=None)
        super().__init__(
            params, defaults | dict(self.more, use_muon=True, ns_dtype=None), **options
        )

    def new_weight(self, p, g, state, group):
        if not group["use_muon"]:
            adamw = dict(maximize=False, amsgrad=False, decoupled_weight_decay=True)
            return Adam.new_weight(self, p, g, state, group | adamw)
        b = average(state, "momentum_buffer", group["momentum"], g)
        u = (1 - group["momentum"]) * g + group["momentum"] * b if group["nesterov"] else b
        if p.numel() == 0:
            return p
        matrices = u if p.dim() == 3 else u.reshape(1, len(p), -1)
        u = torch.stack([orthogonalized(matrix, group) for matrix in matrices])
        u *= matrices.any(-1, keepdim=True)  # NorMuon would magnify the noise in a row of zeros
        u = self.normalized(u if p.dim() == 3 else u[0], state, group).reshape(p.shape)
        rate = group["lr"] * adjustment(*matrices.shape[1:], group["adjust_lr_fn"])
        return p * (1 - group["lr"] * group["weight_decay"]) - rate * u

    def normalized(self, o, state, group):
        return o


class NorMuon(Muon):
    more = (("beta2", 0.95),)

    def normalized(self, o, state, group):
        v = average(state, "second_momentum_buffer", group["beta2"], (o * o).mean(-1, True))
        n = o / (v.sqrt() + 1e-10)
        return n * o.norm(dim=(-2, -1), keepdim=True) / (n.norm(dim=(-2, -1), keepdim=True) + 1e-10)
