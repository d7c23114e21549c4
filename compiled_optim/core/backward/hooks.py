"""The post-accumulate-grad hooks that make each backward pass one step."""

import gc
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from compiled_optim._torch import private
from compiled_optim.devices import kind_of
from compiled_optim.engine.engine import Engine
from compiled_optim.engine.gradients import Gradients, check_layouts
from compiled_optim.engine.inputs import StepInputs
from compiled_optim.engine.storage.sharding import is_distributed
from compiled_optim.engine.storage.slot import can_be_trained, is_large, parameter_name

from .data_parallel import guarded, refuse_wrapped

_REFUSAL = "cannot step in backward"


class _Pass:
    """One backward pass, which is one step. Autograd owns it, and drops it if the pass fails."""

    def __init__(self, engine: Engine, inputs: StepInputs, on_end: Callable[["_Pass"], None]):
        self.engine, self._on_end = engine, on_end
        self.plan = engine.begin(inputs)
        # A hook of the user's may edit the groups' lists, which the plan must not see in this step.
        self.lists = [{"params": inputs.params()}]
        self.inputs, self.params = inputs, self.lists[0]["params"]
        self.indices = {id(self.params[index]): index for index in self.plan.slots}
        self.waiting: dict[int, Tensor] = {}
        self.fired: set[int] = set()
        self._updated: set[int] = set()
        self._streams = {d: _stream(d) for d in self.plan.devices if kind_of(d).has_streams}

    @private.untraced
    def update(self, gradients: Gradients) -> None:
        """Each hook runs on its own node's stream, but all share the numbers and the scratch."""
        with self.engine.lock:
            for device, last in self._streams.items():
                if (stream := _stream(device)) != last:
                    stream.wait_stream(last)
                    self._streams[device] = stream
            self.engine.update(self.plan, self.inputs, self.lists, gradients)
            self._updated.update(gradients.tensors)

    def is_idle(self, param: Tensor) -> bool:
        return self.indices.get(id(param)) not in self._updated

    def __call__(self) -> None:
        self._on_end(self)


class BackwardHooks:
    """The hooks that make an optimizer step in backward. They go when it does."""

    def __init__(
        self,
        optimizer: Optimizer,
        engine_and_inputs: Callable[[Any], tuple[Engine, StepInputs]],
        on_begin: Callable[[Any], None],
        on_end: Callable[[Any, Callable[[Tensor], bool]], None],
    ) -> None:
        """The functions get the optimizer, and `on_end` also a test for idle parameters."""
        self._engine_and_inputs, self._on_begin, self._on_end = engine_and_inputs, on_begin, on_end
        engine, inputs = engine_and_inputs(optimizer)
        _refuse_global_rules(engine, inputs)
        _refuse_second_optimizer(inputs.params())
        refuse_wrapped(inputs.params())
        engine.planner.set_stepping_apart(True)

        self.is_accumulating = self._has_accumulated = False
        self.passes = 0
        self._optimizer = weakref.ref(optimizer)
        self._current: Callable[[], _Pass | None] = _no_pass
        self._lock = threading.Lock()
        # By a parameter's id. They hold neither it nor its hooks, and so end with it.
        self._handles: dict[int, Any] = {}
        self._remove = weakref.finalize(optimizer, _remove_all, self._handles)
        self._attach(inputs.params())
        guarded.add(self)

    @property
    def attached(self) -> bool:
        return self._remove.alive

    def params(self) -> list[Tensor]:
        return self._engine_and_inputs(self._optimizer())[1].params() if self.attached else []

    def remove(self) -> None:
        """Detach the hooks. The optimizer then steps in the ordinary way."""
        if self.attached:
            self._remove()
            engine, _ = self._engine_and_inputs(self._optimizer())
            engine.planner.set_stepping_apart(False)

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
        index, grad = current.indices.get(id(param)), param.grad
        if index is None:  # the user has taken it out of its group
            return
        param.grad = None
        if index in current.fired:
            self._current = _no_pass
            raise RuntimeError(
                f"{_REFUSAL}: the gradient of {current.plan.slots[index].name} arrived twice in "
                "one backward pass, as when reentrant activation checkpointing meets a reused "
                "weight; use checkpoint(..., use_reentrant=False)"
            )
        current.fired.add(index)
        if grad is None:
            return
        if is_large(param) and len(current.plan.cohort_of[index].slots) == 1 and not grad.is_sparse:
            current.update(Gradients({index: grad}, is_partial=True))
        else:
            # Small tensors wait for the end of the pass, where one launch updates them all.
            current.waiting[index] = grad

    @private.untraced
    def _open(self) -> _Pass:
        # Backward runs one thread for each device.
        with self._lock, torch.no_grad():
            if (current := self._current()) is not None:
                return current
            engine, inputs = self._engine_and_inputs(self._optimizer())
            self._on_begin(self._optimizer())
            refuse_wrapped(inputs.params())
            if inputs.transforms or not engine.fits(inputs):
                _refuse_global_rules(engine, inputs)
            current = _Pass(engine, inputs._replace(rows_suffice=False), self._close)
            private.after_backward(current)
            self._current = weakref.ref(current)
            return current

    @private.untraced
    def _close(self, current: _Pass) -> None:
        self._current = _no_pass
        # A parameter that has just been added has had no hook until now.
        missed = self._attach(current.params)
        if self._has_accumulated:
            # Only earlier microbatches may have reached a parameter.
            missed, self._has_accumulated = current.params, False
        grads = current.waiting
        for param in missed:
            if param.grad is not None:
                if (index := current.indices.get(id(param))) is not None:
                    grads[index] = param.grad
                param.grad = None
        current.update(check_layouts(current.engine.algorithm, current.inputs, grads))
        self._on_end(self._optimizer(), current.is_idle)
        self.passes += 1
        private.note_step_for_schedulers(self._optimizer())
        vars(current).clear()  # autograd may hold it for a while yet


def _stream(device: torch.device) -> torch.Stream:
    return torch.accelerator.current_stream(device)


def _no_pass() -> None:
    return None


def _remove_all(handles: dict[int, Any]) -> None:
    for handle in handles.values():
        handle.remove()
    handles.clear()


def _refuse_second_optimizer(params: Sequence[Tensor]) -> None:
    def clashes() -> bool:
        return any(h.attached and any(map(h._is_attached_to, params)) for h in guarded)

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
