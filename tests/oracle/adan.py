"""Adan."""

from tests.oracle.base import Loop, average, count, with_caution


class Adan(Loop):
    def __init__(self, params, **options):
        defaults = dict(lr=1e-3, betas=(0.98, 0.92, 0.99), eps=1e-8, weight_decay=0.0)
        super().__init__(params, defaults | dict(no_prox=False, caution=False), **options)

    def update(self, grads):
        for group in self.param_groups:
            count(group)
        super().update(grads)

    def new_weight(self, p, g, state, group):
        (beta1, beta2, beta3), lr, t = group["betas"], group["lr"], group["step"]
        change, state["neg_pre_grad"] = g + state.get("neg_pre_grad", -g), -g
        m = with_caution(average(state, "exp_avg", beta1, g), g, group) / (1 - beta1**t)
        d = average(state, "exp_avg_diff", beta2, change) / (1 - beta2**t)
        v = average(state, "exp_avg_sq", beta3, (g + beta2 * change) ** 2) / (1 - beta3**t)
        u = (m + beta2 * d) / (v.sqrt() + group["eps"])
        if group["no_prox"]:
            return p - lr * (u + group["weight_decay"] * p)
        return (p - lr * u) / (1 + lr * group["weight_decay"])
