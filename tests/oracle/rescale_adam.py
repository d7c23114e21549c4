"""Adam on one scale a tensor, in Python floats."""

import math

from tests.oracle.base import Loop, average, count, norm


class RescaleAdam(Loop):
    def __init__(
        self,
        params,
        lr=1e-3,
        betas=(0.9, 0.999),
        eps=1e-8,
        min_scale=0,
        grad_clip=0,
        amsgrad=False,
        **extras,
    ):
        defaults = dict(
            lr=lr, betas=betas, eps=eps, min_scale=min_scale, grad_clip=grad_clip, amsgrad=amsgrad
        )
        super().__init__(params, defaults, **extras)

    def new_weight(self, p, g, state, group, is_constraint=True):
        if not state:
            state.update(alpha=1.0, init_norm=norm(p), exp_avg_sq=0.0)
            state.update(cons_step=0, cons_exp_avg=0.0, step=0, exp_avg=0.0)
        if state["init_norm"] == 0 or norm(p) == 0:
            return p
        to_initial = state["init_norm"] / norm(p)

        d = float((g * p).sum()) * to_initial
        if group["grad_clip"] > 0:
            d = min(max(d, -group["grad_clip"]), group["grad_clip"])

        beta1, beta2 = group["betas"]
        branch = "cons_" if is_constraint else ""
        t = count(state, branch + "step")
        m = average(state, branch + "exp_avg", beta1, d)
        v = average(state, "exp_avg_sq", beta2, d * d)
        if group["amsgrad"]:
            v = state["max_exp_avg_sq"] = max(state.get("max_exp_avg_sq", 0.0), v)
        m_hat = m / (1 - beta1**t)
        v_hat = v / (1 - beta2 ** (state["cons_step"] + state["step"]))

        alpha = state["alpha"] - group["lr"] * m_hat / (math.sqrt(v_hat) + group["eps"])
        state["alpha"] = max(alpha, group["min_scale"])
        return p * state["alpha"] * to_initial
