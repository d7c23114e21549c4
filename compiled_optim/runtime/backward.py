"""Stepping during the backward pass, from post-accumulate-grad hooks."""

import gc
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._torch import private
from ..storage.sharding import is_distributed
from ..storage.slot import can_be_trained, parameter_name
from .data_parallel import WrapperGuard
from .engine import Engine
from .inputs import StepInputs
from .plan import Plan

_REFUSAL = "cannot step in backward"


class _Pass:
    """One backward pass, which is one step. Autograd owns it, and drops it if the pass fails."""

    def __init__(self, inputs: StepInputs, plan: Plan, on_end: Callable[["_Pass"], None]) -> None:
        self.inputs, self.plan, self._on_end = inputs, plan, on_end
        self.waiting: list[Any] = [None] * len(plan.params)
        self.fired: set[int] = set()
        self.is_new_plan = False

    def __call__(self) -> None:
        self._on_end(self)


class BackwardHooks:
    """The hooks that make an optimizer step in backward. They go when it does."""

    def __init__(
        self,
        optimizer: Optimizer,
        engine_and_inputs: Callable[[Any], tuple[Engine, StepInputs]],
        check_ready: Callable[[Any], None],
    ) -> None:
        self._engine_and_inputs, self._check_ready = engine_and_inputs, check_ready
        engine, inputs = engine_and_inputs(optimizer)
        _refuse_global_rules(engine, inputs)
        _refuse_second_optimizer(inputs.params())
        self._guard = WrapperGuard(inputs.params())
        engine.apart, engine.plan = True, None

        self.is_accumulating = self._has_accumulated = False
        self.passes = 0
        self._optimizer = weakref.ref(optimizer)
        self._current: Callable[[], _Pass | None] = _no_pass
        self._lock = threading.Lock()
        self._handles: dict[int, Any] = {}
        self._remove = weakref.finalize(optimizer, _remove_all, self._handles, self._guard)
        self._attach(inputs.params())
        _all_hooks.add(self)

    @property
    def attached(self) -> bool:
        return self._remove.alive

    def remove(self) -> None:
        """Detach the hooks. The optimizer then steps in the ordinary way."""
        if self.attached:
            self._remove()
            engine, _ = self._engine_and_inputs(self._optimizer())
            engine.apart, engine.plan = False, None

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Let passes only add to `.grad`. The first one after the block steps on the sum."""
        before, self.is_accumulating = self.is_accumulating, True
        try:
            yield
        finally:
            self.is_accumulating = before

    def refuse_wrappers(self) -> None:
        """For a caller whose backward pass may have reached no hook, as after `fully_shard`."""
        if self.attached:
            self._guard.check(self._engine_and_inputs(self._optimizer())[1].params())

    def _attach(self, params: Sequence[Tensor]) -> list[Tensor]:
        new = [p for p in params if id(p) not in self._handles and can_be_trained(p)]
        for param in new:
            # A frozen parameter gets its hook too, for the day that it is unfrozen.
            was_trainable = param.requires_grad
            hook = param.requires_grad_().register_post_accumulate_grad_hook(self._fire)
            self._handles[id(param)] = (param, hook)
            param.requires_grad_(was_trainable)
        return new

    def _detach_others(self, params: Sequence[Tensor]) -> None:
        """Let go of the parameters that the user has taken out of their groups."""
        for key in self._handles.keys() - set(map(id, params)):
            self._handles.pop(key)[1].remove()

    def _fire(self, param: Tensor) -> None:
        if self.is_accumulating:
            self._has_accumulated = True
            return
        try:
            current = self._current() or self._open()
        except Exception:
            # The step is lost whole, or the next one would get a part of its gradients.
            for held, _ in self._handles.values():
                held.grad = None
            raise
        param_index, grad = current.plan.indices.get(id(param)), param.grad
        if param_index is None:  # the user has taken it out of its group
            return
        if param_index in current.fired:
            param.grad, self._current = None, _no_pass
            raise RuntimeError(
                f"{_REFUSAL}: the gradient of {current.plan.slots[param_index].name} arrived twice "
                "in "
                "one backward pass, as when reentrant activation checkpointing meets a reused "
                "weight; use checkpoint(..., use_reentrant=False)"
            )
        current.fired.add(param_index)
        param.grad = None
        if param_index in current.plan.independent and grad is not None and not grad.is_sparse:
            self._update_now(current, param_index, grad)
        else:
            # Small tensors wait for the end of the pass, where one launch updates them all.
            current.waiting[param_index] = grad

    @private.untraced
    def _update_now(self, current: _Pass, param_index: int, grad: Tensor) -> None:
        with torch.no_grad():
            self._engine.update_one(current.inputs, param_index, grad)

    @private.untraced
    def _open(self) -> _Pass:
        # Backward runs one thread for each device.
        with self._lock, torch.no_grad():
            if (current := self._current()) is not None:
                return current
            engine, inputs = self._engine_and_inputs(self._optimizer())
            old = engine.plan and weakref.ref(engine.plan)
            self._check_ready(self._optimizer())
            self._guard.check(inputs.params())
            if inputs.transforms or not engine.fits(inputs):
                _refuse_global_rules(engine, inputs)
            current = _Pass(inputs, engine.prepare(inputs), self._close)
            current.is_new_plan = not old or old() is not current.plan
            engine.begin(inputs)
            private.after_backward(current)
            self._engine, self._current = engine, weakref.ref(current)
            return current

    @private.untraced
    def _close(self, current: _Pass) -> None:
        self._current = _no_pass
        engine, inputs, grads = self._engine, current.inputs, current.waiting
        missed: list[Tensor] = []
        if current.is_new_plan or len(self._handles) != len(grads):
            # A parameter that has just been added has had no hook until now.
            missed = self._attach(current.plan.params)
            self._detach_others(current.plan.params)
        if self._has_accumulated:
            # Only earlier microbatches may have reached a parameter.
            missed, self._has_accumulated = current.plan.params, False
        for param in missed:
            if param.grad is not None:
                if (param_index := current.plan.indices.get(id(param))) is not None:
                    grads[param_index] = param.grad
                param.grad = None
        with torch.no_grad():
            engine.update(inputs, grads, engine.check_layouts(inputs, grads))
        self.passes += 1
        private.note_step_for_schedulers(self._optimizer())
        del self._engine, current.plan, current.waiting
        if current.is_new_plan:
            # Autograd held the weights while that plan was made, so none of them could move.
            engine.plan = None
            engine.prepare(inputs)


_all_hooks: weakref.WeakSet[BackwardHooks] = weakref.WeakSet()


def _no_pass() -> None:
    return None


def _remove_all(handles: dict[int, Any], guard: WrapperGuard) -> None:
    guard.close()
    for _, handle in handles.values():
        handle.remove()
    handles.clear()


def _refuse_second_optimizer(params: Sequence[Tensor]) -> None:
    def clashes() -> bool:
        return any(
            h.attached and not h._handles.keys().isdisjoint(map(id, params)) for h in _all_hooks
        )

    if clashes():
        gc.collect()  # the other may only be waiting to be collected
    if clashes():
        raise ValueError(
            f"{_REFUSAL}: another optimizer already does for these parameters; remove its hooks, "
            "or drop it and its scheduler"
        )


def _refuse_global_rules(engine: Engine, inputs: StepInputs) -> None:
    for index, group in enumerate(inputs.groups):
        for place, param in enumerate(group["params"]):
            if is_distributed(param):
                name = parameter_name(group, index, place)
                raise ValueError(
                    f"{_REFUSAL}: {name} is a DTensor, and FSDP reduces gradients after hooks run"
                )
    if reason := engine.needs_all_gradients(inputs):
        raise ValueError(f"{_REFUSAL}: {reason} needs every gradient before the first update")
