"""Adagrad whose rate follows the change in the loss."""

import math

import torch

from tests.oracle.base import norm
from tests.oracle.classic import Adagrad


class DeltaAdaGrad(Adagrad):
    def __init__(self, params, foreach=None, **options):
        super().__init__(params, **options)
        self.previous_loss = 0.0
        self.factors = []  # k of each group that had a gradient in the last step

    def update(self, grads, loss):
        change = float(loss) - self.previous_loss
        self.previous_loss = float(loss)
        self.factors = []
        for group in self.param_groups:
            params = [p for p in group["params"] if p in grads]
            if not params:
                continue
            quotients = [self.quotient(p, grads[p], group, change) for p in params]
            k = min(max(sum(quotients) / len(quotients), 0.001), 0.1)
            self.factors.append(k)
            options = group | {"lr": float(group["lr"]) * k}
            for p in params:
                p.copy_(self.new_weight(p, grads[p], self.state[p], options))

    def quotient(self, p, g, group, change):
        g_norm = norm((-g if group["maximize"] else g) + group["weight_decay"] * p)
        if g_norm == 0:
            return 0.0
        if change == -1:
            return math.inf
        start = torch.full_like(p, group["initial_accumulator_value"])
        total = float(self.state[p].get("sum", start).sum())
        q = g_norm / (1 + change)
        return q / total if total != 0 else q
