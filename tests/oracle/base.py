"""What all the loops share: reading gradients, global clipping and the walk over tensors."""

import math

import torch


def norm(x):
    return math.sqrt(float((x * x).sum()))


class Loop(torch.optim.Optimizer):
    """Inherits only the bookkeeping of groups and state, so that schedulers accept it."""

    def __init__(self, params, defaults, max_grad_norm=None, skip_nonfinite=False, **options):
        assert options.keys() <= defaults.keys(), options
        super().__init__(params, defaults | options)
        self.max_grad_norm = max_grad_norm
        self.skip_nonfinite = skip_nonfinite
        self.grad_norm = None
        self.skipped_steps = 0

    def __getstate__(self):
        # torch keeps only groups, state and defaults; a copy needs every plain attribute.
        return {key: value for key, value in vars(self).items() if key != "step"}

    @torch.no_grad()
    def step(self, **arguments):
        grads = self.read_gradients()
        if grads is not None:
            self.update(grads, **arguments)

    def read_gradients(self):
        """Dense gradients by parameter, clipped by their global norm; None to skip the step."""
        grads = {
            p: p.grad.to_dense()
            for group in self.param_groups
            for p in group["params"]
            if p.grad is not None
        }
        self.grad_norm = math.hypot(*(norm(g) for g in grads.values()))
        if self.skip_nonfinite and not all(g.isfinite().all() for g in grads.values()):
            self.skipped_steps += 1
            return None
        if self.max_grad_norm is None:
            return grads
        factor = min(self.max_grad_norm / (self.grad_norm + 1e-6), 1.0)
        return {p: g * factor for p, g in grads.items()}

    def update(self, grads, **arguments):
        for group in self.param_groups:
            for p in group["params"]:
                if p in grads:
                    options = group | {"lr": float(group["lr"])}
                    p.copy_(self.new_weight(p, grads[p], self.state[p], options, **arguments))

    def new_weight(self, p, g, state, group):
        raise NotImplementedError


def count(state, key="step"):
    state[key] = state.get(key, 0) + 1
    return state[key]


def average(state, key, beta, value):
    """Advance an exponential moving average that starts at zero."""
    state[key] = beta * state.get(key, 0.0) + (1 - beta) * value
    return state[key]


def with_caution(update, g, group):
    if not group.get("caution"):
        return update
    mask = update.sign() * g.sign() > 0
    return update * mask / max(int(mask.sum()) / max(1, mask.numel()), 1e-3)
