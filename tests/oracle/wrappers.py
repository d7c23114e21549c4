"""LARS and AGC: each changes the gradients and hands them to the loop that it wraps."""

import torch

from tests.oracle.base import Loop, norm
from tests.oracle.classic import SGD


class Wrapper(Loop):
    def __init__(self, inner):
        super().__init__([{"params": []}], inner.defaults)
        self.inner = inner
        self.param_groups = inner.param_groups
        self.state = inner.state

    def read_gradients(self):
        # Global clipping belongs to the innermost loop but sees the raw gradients.
        grads = self.inner.read_gradients()
        self.grad_norm, self.skipped_steps = self.inner.grad_norm, self.inner.skipped_steps
        return grads


class LARS(Wrapper):
    def __init__(self, optimizer, trust_coef=0.02, clip=True, eps=1e-8):
        super().__init__(optimizer)
        self.trust_coef, self.clip, self.eps = trust_coef, clip, eps

    def update(self, grads, **arguments):
        grads = dict(grads)
        groups = [group for group in self.param_groups if group.get("lars", True)]
        for group in groups:
            for p in group["params"]:
                if p in grads:
                    grads[p] = self.scaled(p, grads[p], group)

        decays = [(group, group["weight_decay"]) for group in groups if "weight_decay" in group]
        for group, _ in decays:
            group["weight_decay"] = 0
        self.inner.update(grads, **arguments)
        for group, decay in decays:
            group["weight_decay"] = decay

    def scaled(self, p, g, group):
        if norm(p) == 0 or norm(g) == 0:
            return g
        lr, decay = float(group["lr"]), group.get("weight_decay", 0)
        a = self.trust_coef * norm(p) / (norm(g) + decay * norm(p) + self.eps)
        if self.clip:
            a = min(a / lr, 1.0) if lr != 0 else 1.0
        return a * (g + decay * p)


class SGDLARS(LARS):
    def __init__(self, params, trust_coef=0.02, clip=True, eps=1e-8, **options):
        super().__init__(SGD(params, **options), trust_coef, clip, eps)


def unitwise_norm(x, units="legacy"):
    """One norm a unit, shaped to broadcast against x."""
    if x.dim() <= 1:
        return (x * x).sum().sqrt()
    per_output = units == "output" or x.dim() == 4
    dims = tuple(range(1, x.dim())) if per_output else (0,)
    return (x * x).sum(dims, keepdim=True).sqrt()


class AGC(Wrapper):
    def __init__(self, params, optim, clipping=1e-2, eps=1e-3, units="legacy"):
        super().__init__(optim)
        self.clipped = list(params)
        self.clipping, self.eps, self.units = clipping, eps, units

    def update(self, grads, **arguments):
        clipped = {p: self.limited(p, grads[p]) for p in self.clipped if p in grads}
        self.inner.update(grads | clipped, **arguments)

    def limited(self, p, g):
        limit = self.clipping * unitwise_norm(p, self.units).clamp(min=self.eps)
        g_norm = unitwise_norm(g, self.units)
        return torch.where(g_norm > limit, g * limit / g_norm.clamp(min=1e-6), g)
