"""SGD, Adam, AdamW and Adagrad, as torch.optim documents them."""

import torch

from tests.oracle.base import Loop, average, count, with_caution


class SGD(Loop):
    def __init__(
        self,
        params,
        lr=1e-3,
        momentum=0,
        dampening=0,
        weight_decay=0,
        nesterov=False,
        maximize=False,
        **extras,
    ):
        defaults = dict(
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
        )
        super().__init__(params, defaults, **extras)

    def new_weight(self, p, g, state, group):
        g = (-g if group["maximize"] else g) + group["weight_decay"] * p
        momentum = group["momentum"]
        if momentum != 0:
            if "momentum_buffer" in state:
                buffer = momentum * state["momentum_buffer"] + (1 - group["dampening"]) * g
            else:
                buffer = g
            state["momentum_buffer"] = buffer
            g = g + momentum * buffer if group["nesterov"] else buffer
        return p - group["lr"] * g


class Adam(Loop):
    def __init__(
        self,
        params,
        lr=1e-3,
        betas=(0.9, 0.999),
        eps=1e-8,
        weight_decay=0,
        amsgrad=False,
        maximize=False,
        decoupled_weight_decay=False,
        **extras,
    ):
        defaults = dict(
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            maximize=maximize,
            decoupled_weight_decay=decoupled_weight_decay,
            caution=False,
        )
        super().__init__(params, defaults, **extras)

    def new_weight(self, p, g, state, group):
        beta1, beta2 = group["betas"]
        t = count(state)
        if group["maximize"]:
            g = -g
        if group["decoupled_weight_decay"]:
            p = p - group["lr"] * group["weight_decay"] * p
        else:
            g = g + group["weight_decay"] * p
        m = average(state, "exp_avg", beta1, g)
        v = average(state, "exp_avg_sq", beta2, g * g)
        if group["amsgrad"]:
            v = state["max_exp_avg_sq"] = torch.maximum(state.get("max_exp_avg_sq", v), v)
        m_hat, v_hat = with_caution(m, g, group) / (1 - beta1**t), v / (1 - beta2**t)
        return p - group["lr"] * m_hat / (v_hat.sqrt() + group["eps"])


class AdamW(Adam):
    def __init__(self, params, weight_decay=1e-2, **options):
        super().__init__(params, weight_decay=weight_decay, decoupled_weight_decay=True, **options)


class Adagrad(Loop):
    def __init__(
        self,
        params,
        lr=1e-2,
        lr_decay=0,
        weight_decay=0,
        initial_accumulator_value=0,
        eps=1e-10,
        maximize=False,
        **extras,
    ):
        defaults = dict(
            lr=lr,
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
            maximize=maximize,
        )
        super().__init__(params, defaults, **extras)

    def new_weight(self, p, g, state, group):
        t = count(state)
        g = (-g if group["maximize"] else g) + group["weight_decay"] * p
        state["sum"] = state.get("sum", group["initial_accumulator_value"]) + g * g
        rate = group["lr"] / (1 + (t - 1) * group["lr_decay"])
        return p - rate * g / (state["sum"].sqrt() + group["eps"])
