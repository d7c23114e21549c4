"""Muon, with the iteration applied to singular values, where the package multiplies matrices."""

import math

import torch

from .base import Loop, average, norm
from .classic import Adam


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
    def __init__(self, params, **options):
        defaults = dict(lr=1e-3, weight_decay=0.1, momentum=0.95, nesterov=True, eps=1e-7)
        defaults |= dict(ns_coefficients=(3.4445, -4.775, 2.0315), ns_steps=5, adjust_lr_fn=None)
        super().__init__(params, defaults | dict(use_muon=True, ns_dtype=None), **options)

    def new_weight(self, p, g, state, group):
        if not group["use_muon"]:
            adamw = dict(maximize=False, amsgrad=False, decoupled_weight_decay=True)
            return Adam.new_weight(self, p, g, state, group | adamw)
        b = average(state, "momentum_buffer", group["momentum"], g)
        u = (1 - group["momentum"]) * g + group["momentum"] * b if group["nesterov"] else b
        if p.numel() == 0:
            return p
        matrices = u if p.dim() == 3 else u.reshape(1, len(p), -1)
        u = torch.stack([orthogonalized(matrix, group) for matrix in matrices]).reshape(p.shape)
        rate = group["lr"] * adjustment(*matrices.shape[1:], group["adjust_lr_fn"])
        return p * (1 - group["lr"] * group["weight_decay"]) - rate * u
