"""Optimizers that update each tensor during the backward pass."""

from typing import Unpack

from torch import nn

from compiled_optim.core.in_backward import InBackwardOptimizer
from compiled_optim.core.keywords import Extras, Number
from compiled_optim.rules.overlap import adalite, overlap_sgd


class OverlapSGD(InBackwardOptimizer):
    """SGD during the backward pass, from euclaise/SlimTrainer, after LOMO (arXiv:2306.09782).

        p ← p − lr·((sign(g) if sign else g) + decay·p)

    Call `init()` once, then `step(loss, lr)`. It cannot clip, skip or unscale, as those need every
    gradient before the first update.

    Departures: `decay` is applied; `step(loss)` keeps the lr; schedulers and checkpoints work.

    Args:
        model: The module to train, or its parameters.
        lr: The learning rate, unless each `step` gives one.
        decay: The rate at which weights shrink.
        sign: Step on the gradient's sign.
    """

    def __init__(
        self,
        model: nn.Module,
        lr: Number | None = None,
        decay: Number = 0.0,
        *,
        sign: bool = False,
        **extras: Unpack[Extras],
    ) -> None:
        super().__init__(model, overlap_sgd, dict(lr=lr, decay=decay, sign=sign), **extras)


class Adalite(InBackwardOptimizer):
    """An adaptive rule with one second moment a column, from euclaise/SlimTrainer.

        g ← g − its mean over all dimensions but the first      if centralize
        β = 1 − t^(−beta_decay)        s = β·v + (1−β)·g² + eps
        v ← s, averaged over dimension 0 for a matrix
        u = g/√s, divided by max(1, its RMS)                    if use_rms
        u ← u·‖p‖/‖g‖ + Lambda·(p − p/‖p‖)                      unless a norm is 0
        u ← m ← momentum_beta·m + (1−momentum_beta)·u           if momentum
        p ← p − lr·(u + decay·p)

    Call `init()` once, then `step(loss, lr)`. It cannot clip, skip or unscale, as those need every
    gradient before the first update.

    t counts the optimizer's steps. v and m are the state `exp_avg_sq` and `exp_avg`. Groups hold
    the `momentum` flag as `use_momentum`, where no scheduler overwrites it.

    Quirk: a vector is centred on its own mean. Departures: those of `OverlapSGD`; a mean over one
    element is not subtracted, so an (n, 1) weight trains; state lives in the optimizer.

    Args:
        model: The module to train, or its parameters.
        lr: The learning rate, unless each `step` gives one.
        decay: The rate at which weights shrink.
        eps: Added to the second moment.
        Lambda: The pull of each tensor towards a norm of 1.
        beta_decay: How fast β approaches 1.
        centralize: Subtract its mean from each slice `g[i]` of the gradient.
        use_rms: Limit u to an RMS of 1.
        momentum: Step on an average of u.
        momentum_beta: The decay of that average.
    """

    def __init__(
        self,
        model: nn.Module,
        lr: Number | None = None,
        decay: Number = 0.0,
        *,
        eps: Number = 1e-5,
        Lambda: Number = 0.01,
        beta_decay: Number = 0.8,
        centralize: bool = True,
        use_rms: bool = True,
        momentum: bool = False,
        momentum_beta: Number = 0.9,
        **extras: Unpack[Extras],
    ) -> None:
        numbers = dict(lr=lr, decay=decay, eps=eps, Lambda=Lambda, beta_decay=beta_decay)
        # Not "momentum": OneCycleLR and CyclicLR would write their own numbers over that key.
        options = dict(centralize=centralize, use_rms=use_rms, use_momentum=bool(momentum))
        defaults = {**numbers, **options, "momentum_beta": momentum_beta}
        super().__init__(model, adalite, defaults, **extras)
        self.param_groups[0].setdefault("steps_taken", 0)
