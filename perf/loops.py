"""Each rule as a competent user would write it: a loop over tensors, in place where it can be.

An update takes a weight, its gradient, that tensor's state and the rule's options. It may
overwrite the gradient. Only the settings in the table of rules are covered.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.linalg import vector_norm

from compiled_optim.tool.bench.rules import BenchRule


def _zeros(state: dict, key: str, like: Tensor) -> Tensor:
    if key not in state:
        state[key] = torch.zeros_like(like)
    return state[key]


def _count(state: dict) -> int:
    state["t"] = state.get("t", 0) + 1
    return state["t"]


def _moments(g: Tensor, state: dict) -> tuple[Tensor, Tensor]:
    m = _zeros(state, "m", g).lerp_(g, 0.1)
    return m, _zeros(state, "v", g).mul_(0.999).addcmul_(g, g, value=0.001)


def sgd(p, g, state, lr, momentum, weight_decay=0.0):
    if weight_decay:
        g.add_(p, alpha=weight_decay)
    p.add_(_zeros(state, "m", p).mul_(momentum).add_(g), alpha=-lr)


def adam(p, g, state, lr, weight_decay=0.0):
    if weight_decay:
        g.add_(p, alpha=weight_decay)
    (m, v), t = _moments(g, state), _count(state)
    root = math.sqrt(1 - 0.999**t)
    p.addcdiv_(m, torch.sqrt(v, out=g).add_(1e-8 * root), value=-lr * root / (1 - 0.9**t))


def adamw(p, g, state, lr, weight_decay):
    adam(p.mul_(1 - lr * weight_decay), g, state, lr)


def adagrad(p, g, state, lr):
    total = _zeros(state, "sum", p).addcmul_(g, g)
    p.addcdiv_(g, total.sqrt().add_(1e-10), value=-lr)


def lamb(p, g, state, lr, weight_decay, sparse=False):
    active = g.any(-1, keepdim=True) if sparse else None
    m, v = _moments(g, state)
    if sparse:
        m.mul_(active)
        v.mul_(active)
    u = torch.div(m, torch.sqrt(v, out=g).add_(1e-6), out=g).add_(p, alpha=weight_decay)
    weight_norm, update_norm = min(vector_norm(p).item(), 10), vector_norm(u).item()
    ratio = weight_norm / update_norm if weight_norm and update_norm else 1
    p.add_(u.mul_(active) if sparse else u, alpha=-lr * ratio)


def _scale_by_trust(p, g, lr, weight_decay, clip):
    weight_norm, grad_norm = vector_norm(p).item(), vector_norm(g).item()
    if weight_norm and grad_norm:
        trust = 0.02 * weight_norm / (grad_norm + weight_decay * weight_norm + 1e-8)
        g.add_(p, alpha=weight_decay).mul_(min(trust / lr, 1) if clip else trust)
    return g


def sgd_lars(p, g, state, lr, momentum, weight_decay, clip):
    sgd(p, _scale_by_trust(p, g, lr, weight_decay, clip), state, lr, momentum)


def lars_adamw(p, g, state, lr, weight_decay):
    adam(p, _scale_by_trust(p, g, lr, weight_decay, clip=True), state, lr)


def agc_sgd(p, g, state, **options):
    dims = None if p.dim() < 2 else (1, 2, 3) if p.dim() == 4 else 0
    limit = vector_norm(p, dim=dims, keepdim=True).clamp_(min=1e-3).mul_(1e-2)
    norm = vector_norm(g, dim=dims, keepdim=True)
    sgd(p, g.mul_(torch.where(norm > limit, limit / norm.clamp(min=1e-6), 1.0)), state, **options)


def rescale_adam(p, g, state, min_scale, lr=1e-3):
    norm = vector_norm(p).item()
    first_norm = state.setdefault("first_norm", norm)
    if not norm or not first_norm:
        return
    d, t = torch.dot(g.flatten(), p.flatten()).item() * first_norm / norm, _count(state)
    m = state["m"] = 0.9 * state.get("m", 0) + 0.1 * d
    v = state["v"] = 0.999 * state.get("v", 0) + 0.001 * d * d
    change = lr * m / (1 - 0.9**t) / (math.sqrt(v / (1 - 0.999**t)) + 1e-8)
    state["alpha"] = max(state.get("alpha", 1) - change, min_scale)
    p.mul_(state["alpha"] * first_norm / norm)


def overlap_sgd(p, g, state, lr):
    p.add_(g, alpha=-lr)


def adalite(p, g, state, lr):
    g.sub_(g.mean(tuple(range(1, g.dim())), keepdim=True) if g.dim() > 1 else g.mean())
    beta = 1 - _count(state) ** -0.8
    weight_norm, grad_norm = vector_norm(p).item(), vector_norm(g).item()
    v = _zeros(state, "v", p[0] if p.dim() == 2 else p)
    s = torch.addcmul(v.mul_(beta).add_(1e-5), g, g, value=1 - beta)
    v.copy_(s.mean(0) if p.dim() == 2 else s)
    u = g.mul_(s.rsqrt_())
    scale = 1 / max(1, vector_norm(u).item() / math.sqrt(u.numel()))
    if weight_norm and grad_norm:
        scale *= weight_norm / grad_norm
        p.mul_(1 - lr * 0.01 * (1 - 1 / weight_norm))
    p.add_(u, alpha=-lr * scale)


def _delta_adagrad_step(params: Sequence[Tensor], lr: float) -> Callable[[], None]:
    states = [{"sum": torch.zeros_like(p)} for p in params]
    previous_loss, loss = 0.0, 1.0

    def step() -> None:
        nonlocal previous_loss
        delta, previous_loss = loss - previous_loss, loss
        ratios = [
            vector_norm(p.grad).item() / (1 + delta) / (state["sum"].sum().item() or 1)
            for p, state in zip(params, states, strict=True)
        ]
        k = min(max(sum(ratios) / len(ratios), 0.001), 0.1)
        for p, state in zip(params, states, strict=True):
            adagrad(p, p.grad, state, lr * k)

    return step


UPDATES = {
    "SGD": sgd,
    "Adam": adam,
    "AdamW": adamw,
    "Adagrad": adagrad,
    "Lamb": lamb,
    "SparseLamb": lamb,
    "SGDLARS": sgd_lars,
    "LARS": lars_adamw,
    "AGC": agc_sgd,
    "RescaleAdam": rescale_adam,
    "OverlapSGD": overlap_sgd,
    "Adalite": adalite,
}


def loop_step(rule: BenchRule, params: Sequence[Tensor]) -> Callable[[], None]:
    if rule.name == "DeltaAdaGrad":
        return torch.no_grad()(_delta_adagrad_step(params, **rule.options))
    update, states = partial(UPDATES[rule.name], **rule.options), [{} for _ in params]

    @torch.no_grad()
    def step() -> None:
        for p, state in zip(params, states, strict=True):
            update(p, p.grad, state)

    return step


def attach_loop_hooks(rule: BenchRule, params: Sequence[Tensor]) -> None:
    update = partial(UPDATES[rule.name], **rule.options)

    def hook(state: dict, p: Tensor) -> None:  # autograd is already off inside backward
        update(p, p.grad, state)
        p.grad = None

    for p in params:
        p.register_post_accumulate_grad_hook(partial(hook, {}))
