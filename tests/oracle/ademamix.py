"""AdEMAMix."""

import math

from tests.oracle.base import Loop, average, count


def half_life(beta):
    return math.log(0.5) / math.log(beta + 1e-8)


class AdEMAMix(Loop):
    def __init__(self, params, **options):
        defaults = dict(lr=1e-3, betas=(0.9, 0.999, 0.9999), alpha=2.0, eps=1e-8, weight_decay=0)
        super().__init__(params, defaults | dict(beta3_warmup=None, alpha_warmup=None), **options)

    def new_weight(self, p, g, state, group):
        (beta1, beta2, beta3), alpha, t = group["betas"], group["alpha"], count(state)
        if t < (group["alpha_warmup"] or 0):
            alpha *= t / group["alpha_warmup"]
        if t < (group["beta3_warmup"] or 0):
            tau = t / group["beta3_warmup"]
            beta3 = 0.5 ** (1 / ((1 - tau) * half_life(beta1) + tau * half_life(beta3)))
        m = average(state, "exp_avg_fast", beta1, g) / (1 - beta1**t)
        z = average(state, "exp_avg_slow", beta3, g)
        v = average(state, "exp_avg_sq", beta2, g * g) / (1 - beta2**t)
        u = (m + alpha * z) / (v.sqrt() + group["eps"])
        return p - group["lr"] * (u + group["weight_decay"] * p)
