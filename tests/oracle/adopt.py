"""ADOPT."""

from tests.oracle.base import Loop, average, count, with_caution


class ADOPT(Loop):
    def __init__(self, params, **options):
        defaults = dict(lr=1e-3, betas=(0.9, 0.9999), eps=1e-6, clip_exp=0.333, weight_decay=0.0)
        defaults |= dict(decoupled=False, caution=False, maximize=False)
        super().__init__(params, defaults, **options)

    def new_weight(self, p, g, state, group):
        (beta1, beta2), lr, t = group["betas"], group["lr"], count(state)
        g = -g if group["maximize"] else g
        if not group["decoupled"]:
            g = g + group["weight_decay"] * p
        if t == 1:
            state.update(exp_avg=0 * g, exp_avg_sq=g * g)
            return p
        u = g / state["exp_avg_sq"].sqrt().clamp(min=group["eps"])
        if group["clip_exp"] is not None:
            u = u.sign() * u.abs().clamp(max=(t - 1) ** group["clip_exp"])
        m = average(state, "exp_avg", beta1, u)
        average(state, "exp_avg_sq", beta2, g * g)
        decay = group["weight_decay"] * p if group["decoupled"] else 0
        return p - lr * (with_caution(m, g, group) + decay)
