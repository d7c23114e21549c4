"""Schedule-free AdamW, which recovers the average x at every step as the paper writes it."""

from tests.oracle.base import Loop, average, count


class AdamWScheduleFree(Loop):
    def __init__(self, params, **options):
        defaults = dict(lr=0.0025, betas=(0.9, 0.999), eps=1e-8, weight_decay=0)
        defaults |= dict(warmup_steps=0, r=0, weight_lr_power=2, weight_sum=0, lr_max=0)
        super().__init__(params, defaults, **options)

    def update(self, grads):
        for group in self.param_groups:
            t = count(group, "k")
            lr = group["scheduled_lr"] = float(group["lr"]) * min(
                1, t / (group["warmup_steps"] or 1)
            )
            group["lr_max"] = max(group["lr_max"], lr)
            weight = t ** group["r"] * group["lr_max"] ** group["weight_lr_power"]
            group["weight_sum"] += weight
            group["share"] = weight and weight / group["weight_sum"]
        super().update(grads)

    def new_weight(self, y, g, state, group):
        (beta1, beta2), c = group["betas"], group["share"]
        v_hat = average(state, "exp_avg_sq", beta2, g * g) / (1 - beta2 ** group["k"])
        z = state.get("z", y)
        part_of_x = y - (1 - beta1) * z  # β₁·x, which is defined at β₁ = 0 too
        u = g / (v_hat.sqrt() + group["eps"]) + group["weight_decay"] * y
        z = state["z"] = z - group["scheduled_lr"] * u
        return (1 - c) * part_of_x + c * beta1 * z + (1 - beta1) * z
