"""The other elementwise optimizers of torch.optim, as it documents them."""

import math

import torch

from tests.oracle.base import Loop, average, count


def after_decay(p, g, group):
    g = -g if group["maximize"] else g
    if group.get("decoupled_weight_decay"):
        return p - group["lr"] * group["weight_decay"] * p, g
    return p, g + group["weight_decay"] * p


_COMMON = dict(weight_decay=0, maximize=False)
_MOMENTS = _COMMON | dict(betas=(0.9, 0.999), eps=1e-8)


class RMSprop(Loop):
    def __init__(self, params, **options):
        defaults = _COMMON | dict(lr=1e-2, alpha=0.99, eps=1e-8, momentum=0, centered=False)
        super().__init__(params, defaults, **options)

    def new_weight(self, p, g, state, group):
        count(state)
        p, g = after_decay(p, g, group)
        variance = average(state, "square_avg", group["alpha"], g * g)
        if group["centered"]:
            variance = variance - average(state, "grad_avg", group["alpha"], g) ** 2
        u = g / (variance.sqrt() + group["eps"])
        if group["momentum"] > 0:
            u = state["momentum_buffer"] = group["momentum"] * state.get("momentum_buffer", 0) + u
        return p - group["lr"] * u


class RAdam(Loop):
    def __init__(self, params, **options):
        defaults = _MOMENTS | dict(lr=1e-3, decoupled_weight_decay=False)
        super().__init__(params, defaults, **options)

    def new_weight(self, p, g, state, group):
        (beta1, beta2), t = group["betas"], count(state)
        p, g = after_decay(p, g, group)
        m_hat = average(state, "exp_avg", beta1, g) / (1 - beta1**t)
        v = average(state, "exp_avg_sq", beta2, g * g)
        rho_max = 2 / (1 - beta2) - 1
        rho = rho_max - 2 * t * beta2**t / (1 - beta2**t)
        if rho <= 5:
            return p - group["lr"] * m_hat
        r = math.sqrt((rho - 4) * (rho - 2) * rho_max / ((rho_max - 4) * (rho_max - 2) * rho))
        return p - group["lr"] * r * m_hat * math.sqrt(1 - beta2**t) / (v.sqrt() + group["eps"])


class NAdam(Loop):
    def __init__(self, params, **options):
        defaults = _MOMENTS | dict(lr=2e-3, momentum_decay=4e-3, decoupled_weight_decay=False)
        super().__init__(params, defaults, **options)

    def new_weight(self, p, g, state, group):
        (beta1, beta2), t = group["betas"], count(state)
        p, g = after_decay(p, g, group)
        mu = beta1 * (1 - 0.96 ** (t * group["momentum_decay"]) / 2)
        mu_next = beta1 * (1 - 0.96 ** ((t + 1) * group["momentum_decay"]) / 2)
        product = state["mu_product"] = state.get("mu_product", 1) * mu
        m = average(state, "exp_avg", beta1, g)
        m_hat = mu_next * m / (1 - product * mu_next) + (1 - mu) * g / (1 - product)
        v_hat = average(state, "exp_avg_sq", beta2, g * g) / (1 - beta2**t)
        return p - group["lr"] * m_hat / (v_hat.sqrt() + group["eps"])


class Adamax(Loop):
    def __init__(self, params, **options):
        defaults = _MOMENTS | dict(lr=2e-3)
        super().__init__(params, defaults, **options)

    def new_weight(self, p, g, state, group):
        (beta1, beta2), t = group["betas"], count(state)
        p, g = after_decay(p, g, group)
        m_hat = average(state, "exp_avg", beta1, g) / (1 - beta1**t)
        state["exp_inf"] = (g.abs() + group["eps"]).clamp(min=beta2 * state.get("exp_inf", 0))
        return p - group["lr"] * m_hat / state["exp_inf"]


class Adadelta(Loop):
    def __init__(self, params, **options):
        defaults = _COMMON | dict(lr=1.0, rho=0.9, eps=1e-6)
        super().__init__(params, defaults, **options)

    def new_weight(self, p, g, state, group):
        count(state)
        p, g = after_decay(p, g, group)
        v = average(state, "square_avg", group["rho"], g * g)
        delta = (state.get("acc_delta", 0) + group["eps"]) ** 0.5 / (v + group["eps"]).sqrt() * g
        average(state, "acc_delta", group["rho"], delta * delta)
        return p - group["lr"] * delta


class ASGD(Loop):
    def __init__(self, params, **options):
        defaults = _COMMON | dict(lr=1e-2, lambd=1e-4, alpha=0.75, t0=1e6)
        super().__init__(params, defaults, **options)

    def new_weight(self, p, g, state, group):
        lr, lambd, t = group["lr"], group["lambd"], count(state)
        p, g = after_decay(p, g, group)
        eta, mu = state.get("eta", lr), state.get("mu", 1)
        p = p - eta * (lambd * p + g)
        average(state, "ax", 1 - mu, p)
        state["eta"] = lr / (1 + lambd * lr * t) ** group["alpha"]
        state["mu"] = 1 / max(1, t - group["t0"])
        return p


class Rprop(Loop):
    def __init__(self, params, **options):
        defaults = dict(lr=1e-2, etas=(0.5, 1.2), step_sizes=(1e-6, 50), maximize=False)
        super().__init__(params, defaults, **options)

    def new_weight(self, p, g, state, group):
        count(state)
        g = -g if group["maximize"] else g
        product = g * state.get("prev", 0)
        size = state.get("step_size", torch.full_like(p, group["lr"]))
        size = torch.where(product < 0, size * group["etas"][0], size)
        size = torch.where(product > 0, size * group["etas"][1], size)
        state["step_size"] = size.clamp(*group["step_sizes"])
        state["prev"] = g * (product >= 0)
        return p - state["step_size"] * state["prev"].sign()
