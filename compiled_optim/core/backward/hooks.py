"""The post-accumulate-grad hooks that make each backward pass one step."""

import gc
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor

from compiled_optim._torch import private
from compiled_optim.engine.engine import Engine
from compiled_optim.engine.inputs import StepInputs
from compiled_optim.engine.partial_step import PartialStep
from compiled_optim.engine.storage.sharding import is_distributed
from compiled_optim.engine.storage.slot import can_be_trained, parameter_name

from .data_parallel import all_hooks, refuse_wrapped

_REFUSAL = "cannot step in backward"


class _Optimizer(Protocol):
    def _engine_and_inputs(self) -> tuple[Engine, StepInputs]: ...

    def _check_ready(self) -> None: ...

    def _after_backward(self, is_idle: Callable[[Tensor], bool]) -> None: ...


class _Pass:
    """One backward pass, which is one step. Autograd owns it, and drops it if the pass fails."""

    def __init__(self, step: PartialStep, on_end: Callable[["_Pass"], None]) -> None:
        self.step = step
        # The ids of the parameters whose hooks have run.
        self.fired: set[int] = set()
        self._on_end = on_end

    def __call__(self) -> None:
        self._on_end(self)


class BackwardHooks:
    """The hooks that make an optimizer step in backward. They go when it does."""

    def __init__(self, optimizer: _Optimizer) -> None:
        engine, inputs = optimizer._engine_and_inputs()
        _refuse_global_rules(engine, inputs)
        _refuse_second_optimizer(inputs.params())
        refuse_wrapped(inputs.params())
        engine.allow_partial_steps(True)

        self.is_accumulating = False
        self._has_accumulated = False
        self.passes = 0
        self._optimizer: Callable[[], Any] = weakref.ref(optimizer)
        self._current: Callable[[], _Pass | None] = _no_pass
        self._lock = threading.Lock()
        # By a parameter's id. They hold neither it nor its hooks, and so end with it.
        self._handles: dict[int, Any] = {}
        self._remove = weakref.finalize(optimizer, _remove_all, self._handles)
        self._attach(inputs.params())
        all_hooks.add(self)

    @property
    def attached(self) -> bool:
        return self._remove.alive

    def params(self) -> list[Tensor]:
        return self._optimizer()._engine_and_inputs()[1].params() if self.attached else []

    def remove(self) -> None:
        """Detach the hooks. The optimizer then steps in the ordinary way."""
        if self.attached:
            self._remove()
            engine, _ = self._optimizer()._engine_and_inputs()
            engine.allow_partial_steps(False)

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
        refuse_wrapped(self.params())

    def _is_attached_to(self, param: Tensor) -> bool:
        handle = self._handles.get(id(param))
        return handle is not None and handle.hooks_dict_ref() is not None

    def _attach(self, params: Sequence[Tensor]) -> list[Tensor]:
        """Hook the parameters that are new, and let go of those that have left their groups."""
        for key in self._handles.keys() - set(map(id, params)):
            self._handles.pop(key).remove()
        new = [p for p in params if not self._is_attached_to(p) and can_be_trained(p)]
        for param in new:
            # A frozen parameter gets its hook too, for the day that it is unfrozen.
            was_trainable = param.requires_grad
            handle = param.requires_grad_().register_post_accumulate_grad_hook(self._fire)
            self._handles[id(param)] = handle
            param.requires_grad_(was_trainable)
        return new

    def _fire(self, param: Tensor) -> None:
        if self.is_accumulating:
            self._has_accumulated = True
            return
        try:
            current = self._current() or self._open()
        except Exception:
            # The step is lost whole, or the next one would get a part of its gradients.
            for each in (param, *self.params()):
                each.grad = None
            raise
        if not current.step.includes(param):  # the user has taken it out of its group
            return
        grad, param.grad = param.grad, None
        if id(param) in current.fired:
            self._current = _no_pass
            raise RuntimeError(
                f"{_REFUSAL}: the gradient of {current.step.name_of(param)} arrived twice in "
                "one backward pass, as when reentrant activation checkpointing meets a reused "
                "weight; use checkpoint(..., use_reentrant=False)"
            )
        current.fired.add(id(param))
        if grad is not None:
            current.step.add(param, grad)

    @private.untraced
    def _open(self) -> _Pass:
        # Backward runs one thread for each device.
        with self._lock, torch.no_grad():
            if (current := self._current()) is not None:
                return current
            engine, inputs = self._optimizer()._engine_and_inputs()
            self._optimizer()._check_ready()
            refuse_wrapped(inputs.params())
            if inputs.transforms or not engine.fits(inputs):
                _refuse_global_rules(engine, inputs)
            current = _Pass(PartialStep(engine, inputs), self._close)
            private.after_backward(current)
            self._current = weakref.ref(current)
            return current

    @private.untraced
    def _close(self, current: _Pass) -> None:
        self._current = _no_pass
        step = current.step
        # A parameter that has just been added has had no hook until now.
        missed = self._attach(step.params)
        if self._has_accumulated:
            # Only earlier microbatches may have reached a parameter.
            missed, self._has_accumulated = step.params, False
        for param in missed:
            if param.grad is not None:
                if step.includes(param):
                    step.add_to_last_launch(param, param.grad)
                param.grad = None
        step.finish()
        self._optimizer()._after_backward(step.is_idle)
        self.passes += 1
        private.note_step_for_schedulers(self._optimizer())
        vars(current).clear()  # autograd may hold it for a while yet


def _no_pass() -> None:
    return None


def _remove_all(handles: dict[int, Any]) -> None:
    for handle in handles.values():
        handle.remove()
    handles.clear()


def _refuse_second_optimizer(params: Sequence[Tensor]) -> None:
    def clashes() -> bool:
        return any(
            hooks.attached and any(map(hooks._is_attached_to, params)) for hooks in all_hooks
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
