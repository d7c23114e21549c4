"""The in-backward rules, stepped here from finished gradients."""

import math

from tests.oracle.base import Loop, average, norm


class OverlapSGD(Loop):
    def __init__(self, params, lr=None, decay=0.0, sign=False):
        super().__init__(params, dict(lr=lr, decay=decay, sign=sign))

    def new_weight(self, p, g, state, group):
        u = g.sign() if group["sign"] else g
        return p - group["lr"] * (u + group["decay"] * p)


def centred(g):
    dims = tuple(range(1, g.dim())) if g.dim() > 1 else tuple(range(g.dim()))
    if math.prod(g.shape[dim] for dim in dims) == 1:
        return g
    return g - g.mean(dims, keepdim=True)


class Adalite(Loop):
    def __init__(
        self,
        params,
        lr=None,
        decay=0.0,
        eps=1e-5,
        Lambda=0.01,
        beta_decay=0.8,
        centralize=True,
        use_rms=True,
        momentum=False,
        momentum_beta=0.9,
    ):
        defaults = dict(
            lr=lr,
            decay=decay,
            eps=eps,
            Lambda=Lambda,
            beta_decay=beta_decay,
            centralize=centralize,
            use_rms=use_rms,
            momentum=momentum,
            momentum_beta=momentum_beta,
        )
        super().__init__(params, defaults)
        self.steps = 0

    def update(self, grads):
        self.steps += 1
        super().update(grads)

    def new_weight(self, p, g, state, group):
        if p.numel() == 0:
            return p
        if group["centralize"]:
            g = centred(g)
        beta = 1 - self.steps ** -group["beta_decay"]
        s = (1 - beta) * g * g + beta * state.get("exp_avg_sq", 0.0) + group["eps"]
        state["exp_avg_sq"] = s.mean(0) if p.dim() == 2 else s

        u = g / s.sqrt()
        if group["use_rms"]:
            u = u / max(1.0, math.sqrt(float((u * u).mean())))
        if norm(p) != 0 and norm(g) != 0:
            u = u * norm(p) / norm(g) + group["Lambda"] * (p - p / norm(p))
        if group["momentum"]:
            u = average(state, "exp_avg", group["momentum_beta"], u)
        return p - group["lr"] * (u + group["decay"] * p)
