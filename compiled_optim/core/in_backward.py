"""`step_in_backward`, and the base of the optimizers that always step there."""

import weakref
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol, Unpack

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from compiled_optim._torch import private
from compiled_optim.compiler.program import AnyRule

from .backward import BackwardHooks
from .base import BaseOptimizer, Closure, evaluate
from .built_in import BuiltIn
from .keywords import Extras, Number
from .validation import check_number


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
    _ever_hooked.add(optimizer)
    return optimizer._attach_backward_hooks()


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
        passes_before = hooks and hooks.passes

        if loss is not None:
            loss.backward()
        else:
            loss = evaluate(closure)
        if hooks is not None:
            if hooks.is_accumulating or hooks.passes != passes_before:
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
