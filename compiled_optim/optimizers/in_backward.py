"""Optimizers that update each tensor during the backward pass."""

import weakref
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol, Unpack

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from compiled_optim._torch import private
from compiled_optim.compiler.program import AnyRule
from compiled_optim.core.backward import BackwardHooks
from compiled_optim.core.base import BaseOptimizer, Closure, evaluate
from compiled_optim.core.built_in import BuiltIn
from compiled_optim.core.keywords import Extras, Number
from compiled_optim.core.validation import check_number
from compiled_optim.rules.overlap import adalite, overlap_sgd


class Hooks(Protocol):
    """What `step_in_backward` returns."""

    def remove(self) -> None:
        """Detach the hooks. The optimizer then steps in the ordinary way."""

    def accumulating(self) -> AbstractContextManager[None]:
        """A block in which backward passes only add up gradients."""


_ever_hooked: weakref.WeakSet[BaseOptimizer] = weakref.WeakSet()


def hooked_optimizers() -> list[BaseOptimizer]:
    """Those that step in backward, where nobody calls their `step`."""
    return [optimizer for optimizer in _ever_hooked if optimizer._steps_in_backward()]


def step_in_backward(optimizer: Optimizer) -> Hooks:
    """Make every `loss.backward()` one step of `optimizer`, which frees gradients as it goes.

    The hooks last until `remove()` is called on the result, or the optimizer is dropped.
    Inside `with result.accumulating():`, passes only add up gradients for the next one outside.
    A second call returns the same handle. The idea is LOMO's (arXiv:2306.09782).

    Args:
        optimizer: One of this package's, with no clipping, skipping or sum over tensors. Its model
            may not be wrapped by DDP or FSDP, now or later.
    """
    if not isinstance(optimizer, BaseOptimizer):
        raise TypeError(f"{type(optimizer).__name__} is not from compiled_optim: see convert()")
    is_new = not optimizer._steps_in_backward()
    hooks = _attach(optimizer)
    if is_new and all(group.get("lr", 0) is not None for group in optimizer.param_groups):
        engine, inputs = optimizer._engine_and_inputs()
        engine.prepare(inputs)
    return hooks


def _attach(optimizer: BaseOptimizer) -> BackwardHooks:
    if optimizer._backward_hooks is None or not optimizer._backward_hooks.attached:
        cls = type(optimizer)
        _ever_hooked.add(optimizer)
        optimizer._backward_hooks = BackwardHooks(
            optimizer, cls._engine_and_inputs, cls._begin_backward, cls._end_backward
        )
    return optimizer._backward_hooks


class InBackwardOptimizer(BuiltIn):
    def __init__(
        self, model: Any, rule: AnyRule, defaults: Mapping[str, Any], **extras: Unpack[Extras]
    ) -> None:
        params = model.parameters() if isinstance(model, nn.Module) else model
        super().__init__(params, rule, defaults, **extras)
        if reason := self._engine.needs_all_gradients(self._inputs({})):
            raise ValueError(f"{type(self).__name__} steps in backward, which rules out {reason}")

    def init(self) -> None:
        """Attach the hooks. Calling it again does nothing."""
        step_in_backward(self)

    def remove_hooks(self) -> None:
        """Detach the hooks. `step(loss)` then updates after the backward pass."""
        if self._backward_hooks is not None:
            self._backward_hooks.remove()

    def accumulating(self) -> AbstractContextManager[None]:
        """A block in which `step(loss)` and `loss.backward()` only add up gradients."""
        return (self._backward_hooks or _attach(self)).accumulating()

    @private.untraced
    def step(  # type: ignore[override]
        self,
        loss: Tensor | Closure | None = None,
        lr: Number | None = None,
        *,
        closure: Closure | None = None,
    ) -> Any:
        """Run `loss.backward()`, or a closure that does, updating on the way. Return the loss.

        `lr` replaces every group's learning rate from now on.
        """
        if loss is not None and closure is not None:
            raise TypeError("step takes a loss or a closure, not both")
        if lr is not None:
            self._set_lr(lr)
        self._check_ready()
        if callable(loss):
            loss, closure = None, loss
        backward_runs = loss is not None or closure is not None
        hooks = self._backward_hooks or (_attach(self) if backward_runs else None)
        passes = hooks and hooks.passes

        if loss is not None:
            loss.backward()
        else:
            loss = evaluate(closure)
        if hooks is not None:
            if hooks.is_accumulating or hooks.passes != passes:
                return loss
            hooks.refuse_wrappers()
        params = self._inputs({}).params()
        if backward_runs or any(p.grad is not None for p in params):
            self._update()
            for param in params:
                param.grad = None
        return loss

    def _check_ready(self) -> None:
        super()._check_ready()
        if any(group["lr"] is None for group in self.param_groups):
            raise ValueError("there is no lr: give one to the constructor, or call step(loss, lr)")

    def _set_lr(self, lr: Number) -> None:
        check_number("lr", lr)
        for group in self.param_groups:
            if not isinstance(group["lr"], Tensor):
                group["lr"] = lr
            elif group["lr"] is not lr:
                with torch.no_grad():
                    group["lr"].fill_(lr.reshape(()) if isinstance(lr, Tensor) else lr)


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
