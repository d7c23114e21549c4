"""MARS."""

from tests.oracle.base import Loop, average, count, norm, with_caution


class MARS(Loop):
    def __init__(self, params, **options):
        defaults = dict(lr=3e-3, betas=(0.9, 0.99), eps=1e-8, weight_decay=0.0, gamma=0.025)
        defaults |= dict(mars_type="adamw", optimize_1d=False, lr_1d_factor=1.0, caution=False)
        defaults["betas_1d"] = options.get("betas", defaults["betas"])
        super().__init__(params, defaults, **options)

    def new_weight(self, p, g, state, group):
        t, last, state["last_grad"] = count(state), state.get("last_grad", g), g.clone()
        is_plain = p.dim() < 2 and not group["optimize_1d"]
        beta1, beta2 = group["betas_1d" if is_plain else "betas"]
        c, lr = g, group["lr"] * (group["lr_1d_factor"] if is_plain else 1)
        if not is_plain:
            c = g + group["gamma"] * beta1 / (1 - beta1) * (g - last)
            c = c / max(1, norm(c))
        m = with_caution(average(state, "exp_avg", beta1, c), g, group)
        if group["mars_type"] == "lion" and not is_plain:
            u = m.sign()
        else:
            v = average(state, "exp_avg_sq", beta2, c * c) / (1 - beta2**t)
            u = m / (1 - beta1**t) / (v.sqrt() + group["eps"])
        return p - lr * (u + group["weight_decay"] * p)
