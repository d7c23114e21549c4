"""Transforms for `chain`, after optax's.

Each takes the `Step` x and the update u so far, reads the group's numbers that it names, and
returns the new update.
"""

import torch
from torch import Tensor

from .common import average, decayed, moments, ratio_or_one, where_decay_acts
from .muon import orthogonalized
from .step import Step

__all__ = [
    "add_cautious_decay",
    "add_decayed_weights",
    "clip_by_global_norm",
    "clip_by_rms",
    "orthogonalize",
    "scale_by_adam",
    "scale_by_learning_rate",
    "scale_by_rms",
    "scale_by_trust_ratio",
    "sign",
    "trace",
]


def scale_by_learning_rate(x: Step, update: Tensor) -> Tensor:
    """lr·u"""
    return x.hyper("lr") * update


def add_decayed_weights(x: Step, update: Tensor) -> Tensor:
    """u + weight_decay·p. With the group's `cautious_decay` it is `add_cautious_decay`."""
    return decayed(update, x.weight, where_decay_acts(x, x.hyper("weight_decay"), update))


def add_cautious_decay(x: Step, update: Tensor) -> Tensor:
    """u + weight_decay·p where u·p ≥ 0, and u elsewhere (Chen et al., arXiv:2510.12402)."""
    decay = torch.where(update * x.weight >= 0, x.hyper("weight_decay"), 0.0)
    return decayed(update, x.weight, decay)


def trace(x: Step, update: Tensor) -> Tensor:
    """m ← momentum·m + u. The result is m, or with `nesterov`, u + momentum·m."""
    m = x.hyper("momentum") * x.state("momentum_buffer") + update
    x.store(momentum_buffer=m)
    return update + x.hyper("momentum") * m if x.option("nesterov") else m


def scale_by_adam(x: Step, update: Tensor) -> Tensor:
    """Adam's m̂ / (√v̂ + eps), with the averages at the rates `betas`."""
    (beta1, beta2), t, (m, v) = x.hyper("betas"), x.count(), moments(x, update)
    root = (1 - beta2**t).sqrt()
    return root / (1 - beta1**t) * m / (v.sqrt() + x.hyper("eps") * root)


def scale_by_rms(x: Step, update: Tensor) -> Tensor:
    """RMSprop's u / (√v + eps), with v an average of u² at the rate `alpha`."""
    v = average(x.state("square_avg"), update * update, x.hyper("alpha"))
    x.store(square_avg=v)
    return update / (v.sqrt() + x.hyper("eps"))


def scale_by_trust_ratio(x: Step, update: Tensor) -> Tensor:
    """LAMB's u·‖p‖/‖u‖, or u if either norm is 0."""
    return update * ratio_or_one(x.norm(x.weight), x.norm(update))


def sign(x: Step, update: Tensor) -> Tensor:
    """−1, 0 or 1 for each element."""
    return update.sign()


def orthogonalize(x: Step, update: Tensor) -> Tensor:
    """Muon's iteration on a matrix, or a stack or bank of them. A vector passes unchanged.

    It reads Muon's `ns_*` options, `split_sizes`, `num_heads` and `matrix_view` from the group.
    """
    return orthogonalized(x, update) if x.ndim > 1 else update


def clip_by_rms(x: Step, update: Tensor) -> Tensor:
    """Limit each tensor's root mean square to `max_rms`."""
    return update * _limit(x.mean(update * update).sqrt(), x.hyper("max_rms"))


def clip_by_global_norm(x: Step, update: Tensor) -> Tensor:
    """Limit the norm of all tensors' updates together to `max_norm`."""
    return update * _limit(x.sum_over_tensors(x.sum(update * update)).sqrt(), x.hyper("max_norm"))


def _limit(size: Tensor, most: Tensor) -> Tensor:
    return torch.where(size > most, most / size, 1.0)
