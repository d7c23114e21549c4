"""Lion."""

from tests.oracle.base import Loop, average, with_caution


class Lion(Loop):
    def __init__(self, params, **options):
        defaults = dict(lr=1e-4, betas=(0.9, 0.99), weight_decay=0, caution=False)
        super().__init__(params, defaults, **options)

    def new_weight(self, p, g, state, group):
        beta1, beta2 = group["betas"]
        u = (beta1 * state.get("exp_avg", 0) + (1 - beta1) * g).sign()
        average(state, "exp_avg", beta2, g)
        return p - group["lr"] * (with_caution(u, g, group) + group["weight_decay"] * p)
