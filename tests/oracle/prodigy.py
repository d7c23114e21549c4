"""Prodigy: algorithm 4 of the paper, with prodigyopt's scaling by d/d0."""

import math

import torch

from tests.oracle.base import Loop, average, count


class Prodigy(Loop):
    def __init__(self, params, **options):
        defaults = dict(lr=1.0, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, d0=1e-6, d_coef=1.0)
        super().__init__(params, defaults | dict(growth_rate=math.inf), **options)
        self.d = self.d_max = self.defaults["d0"]
        self.numerator = 0.0

    def update(self, grads):
        first, d = self.param_groups[0], self.d
        (beta1, beta2), d0 = first["betas"], first["d0"]
        beta3, rate = math.sqrt(beta2), d * max(float(group["lr"]) for group in self.param_groups)
        members = [(p, group) for group in self.param_groups for p in group["params"] if p in grads]

        numerator, denominator = beta3 * self.numerator, 0.0
        for p, group in members:
            state, g = self.state[p], grads[p]
            if not state:
                state.update({key: torch.zeros_like(p) for key in ("s", "exp_avg", "exp_avg_sq")})
                state.update(p0=p.clone(), step=0)
            if group["lr"] > 0:
                average(state, "exp_avg", beta1, d * g)
                average(state, "exp_avg_sq", beta2, (d * g) ** 2)
                state["s"] = beta3 * state["s"] + d / d0 * rate * g
                numerator += d / d0 * rate * float((g * (state["p0"] - p)).sum())
                denominator += float(state["s"].abs().sum())
        if denominator == 0:
            return

        estimate = first["d_coef"] * numerator / denominator
        self.numerator, self.d_max = numerator, max(self.d_max, estimate)
        self.d = min(self.d_max, (max(d, estimate) if d == d0 else d) * first["growth_rate"])
        for p, group in members:
            state = self.state[p]
            count(state)
            m = state["exp_avg"] * (1 if beta1 else self.d / d)
            u = m / (state["exp_avg_sq"].sqrt() + self.d * group["eps"])
            p -= rate * (u + group["weight_decay"] * p)
