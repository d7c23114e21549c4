"""Adam on one scale per tensor, from GradInit (Zhu et al., arXiv:2102.08098)."""

import torch
from torch import Tensor

from .common import average
from .step import FullStep


def rescale_adam(x: FullStep) -> Tensor:
    (beta1, beta2), clip = x.hyper("betas"), x.hyper("grad_clip")
    norm = x.norm(x.weight)
    recorded = x.state("init_norm", per="tensor", initial=-1)
    init_norm = torch.where(recorded < 0, norm, recorded)
    x.store(init_norm=init_norm)
    directed = (init_norm != 0) & (norm != 0)

    def old(name: str, initial: float = 0) -> Tensor:
        return x.state(name, per="tensor", initial=initial)

    def update(name: str, value: Tensor, where: Tensor = directed) -> Tensor:
        new = torch.where(where, value, old(name))
        x.store(**{name: new})
        return new

    d = x.sum(x.grad * x.weight) * init_norm / norm
    d = torch.where(clip > 0, d.clamp(-clip, clip), d)

    def branch(prefix: str, taken: Tensor) -> tuple[Tensor, Tensor]:
        t = update(f"{prefix}step", old(f"{prefix}step") + 1, directed & taken)
        m = update(f"{prefix}exp_avg", average(old(f"{prefix}exp_avg"), d, beta1), directed & taken)
        return t, m / (1 - beta1**t)

    is_constraint = x.step_input("is_constraint") != 0
    cons_t, cons_m = branch("cons_", is_constraint)
    t, m = branch("", ~is_constraint)
    v = update("exp_avg_sq", average(old("exp_avg_sq"), d * d, beta2))
    if x.option("amsgrad"):
        v = update("max_exp_avg_sq", torch.maximum(old("max_exp_avg_sq"), v))

    spread = (v / (1 - beta2 ** (cons_t + t))).sqrt() + x.hyper("eps")
    alpha = old("alpha", 1) - x.hyper("lr") * torch.where(is_constraint, cons_m, m) / spread
    alpha = update("alpha", torch.maximum(alpha, x.hyper("min_scale")))
    return x.weight * torch.where(directed, alpha * init_norm / norm, 1.0)
