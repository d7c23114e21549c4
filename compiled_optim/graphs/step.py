"""`capture_step`: `graphed` for one model and one loss, ready to replay after its first call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from compiled_optim._torch import private
from compiled_optim.core.in_backward import InBackwardOptimizer
from compiled_optim.core.wrapper import Wrapper
from compiled_optim.integrations.parameters import params_of

from .control.controller import Controller
from .engines import engine_side
from .observing.observation import Observation
from .options import Options, check_count
from .training_step import TrainingStep
from .values.inputs import Call, parts_in
from .watching.places import CONTENTS, Place


def capture_step(
    loss_fn: Callable[..., Tensor],
    model: nn.Module,
    optimizer: Optimizer,
    *,
    accumulate: int = 1,
    scaler: torch.amp.GradScaler | None = None,
    warmup: int = 3,
    process_group: "torch.distributed.ProcessGroup | None" = None,
    compile: bool = False,
) -> "CapturedStep":
    """Return a function that takes a batch, trains on it for one step and returns the loss.

    It is `graphed` around `zero_grad`, forward, backward and `step`, with the same contract, and
    with `replays` and `explain()`. On CUDA the first call also warms up and captures, without
    changing any weight, so that the next one replays. On a CPU it does the same work without a
    graph, unless you pass `compile=True`. Step a scheduler after each call, as usual. For several
    models or optimizers, or other results than the loss, see `graphed`.

    Args:
        loss_fn: Takes the batch and returns its mean loss. Tensors in the batch may be nested in
            lists, tuples and dicts, and are moved to the model's device.
        model: Every module that `loss_fn` trains. Its gradients are cleared in each call.
        optimizer: One of this package's.
        accumulate: Split each batch along its first dimension, and add up this many gradients.
        scaler: A GradScaler, for an optimizer with `fused_unscale=True`.
        warmup: Forward and backward passes before each capture. DDP's first gets at least 11.
        process_group: The ranks that must capture together, if `loss_fn` or a hook runs
            collectives of its own. Those of DDP, FSDP, DTensors and SyncBatchNorm are found.
        compile: As for `graphed`. The first calls are then the warm-up.
    """
    if any(isinstance(each, list | tuple | dict) for each in (loss_fn, model, optimizer)):
        raise TypeError(
            "capture_step takes one loss, one model and one optimizer. For several, write the "
            "whole update as a function, and give that to compiled_optim.graphed"
        )
    own: Any = engine_side(optimizer) if isinstance(optimizer, Optimizer) else None
    if own is None or (isinstance(own, Wrapper) and own._core is None):
        raise TypeError("capture_step needs an optimizer from compiled_optim: see convert()")
    check_count("accumulate", accumulate)
    options = Options(
        warmup, rehearse=False, compile=compile, strict=False, process_group=process_group
    )
    options.check()
    if scaler is not None and not scaler.is_enabled():
        scaler = None
    if scaler:
        if not getattr(optimizer, private.AMP_SCALING_FLAG, False):
            message = "GradScaler reads the host unless the optimizer has fused_unscale=True"
            raise ValueError(message)
        # Else `fused=True` would first need the kernels that unscale inside the capture.
        own.fused_unscale = True
    step = TrainingStep(loss_fn, model, optimizer, accumulate, scaler, process_group)
    core = step.layers[-1]
    if isinstance(core, InBackwardOptimizer) and not core._backward_hooks:
        core.init()
    return CapturedStep(step, options)


class CapturedStep:
    """What `capture_step` returns."""

    def __init__(self, step: TrainingStep, options: Options) -> None:
        self._step = step
        self._options = options
        self._controller = Controller("train_step", options)

    @property
    def replays(self) -> int:
        """How many calls have replayed a graph."""
        return self._controller.stats.replays

    def explain(self) -> str:
        """As for `graphed`."""
        return self._controller.stats.explain("train_step")

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        step, controller = self._step, self._controller
        step.layers[0]._check_ready()
        if any(hooks.is_accumulating for hooks in step.hooks()):
            raise RuntimeError("each call is a whole step: pass accumulate=, not accumulating()")
        if not controller.variants.all:
            _refuse_several_devices(params_of(step.optimizer))
        warming_calls = controller.warming_calls
        loss: Tensor = controller.take(step, args, kwargs)
        if controller.warming_calls > warming_calls and controller.can_work_ahead():
            # The real step has shown all that a call changes, so further passes can be undone.
            call = args, tuple(kwargs.items())
            undo = _Undo(step, controller.variants.all[0].observation, call)
            controller.work_ahead(step, self._without_stepping, call, undo.afterwards)
        return loss

    def _without_stepping(self, *args: Any, **kwargs: Any) -> Tensor:
        core = self._step.layers[-1]
        core._update = lambda **_: None
        try:
            with self._step.without_stepping_in_backward():
                return self._step(*args, **kwargs)
        finally:
            del core._update


class _Undo:
    """Saves all that a call like the observed one changes, apart from the optimizer's step."""

    def __init__(self, step: TrainingStep, observation: Observation, call: Call) -> None:
        self._device = observation.device
        self._generators = observation.generators
        self._places = observation.outcome.written_places()
        stored = parts_in(tuple(p.before for p in self._places if p.kind is not CONTENTS))
        arguments = parts_in(call)
        for owner in stored.owners + arguments.owners:
            self._places.append(Place(CONTENTS, owner, None, "", CONTENTS.get(owner, None)))
        stepped = set(map(id, params_of(step.optimizer)))
        tensors = [
            tensor for tensor in observation.static_tensors.written if id(tensor) not in stepped
        ]
        tensors += stored.tensors
        if observation.changed_inputs:
            tensors += arguments.tensors
        # FSDP's gathered weights have no memory between calls.
        tensors = [tensor for tensor in tensors if not private.is_freed(tensor)]
        self._tensors = [(tensor.detach(), tensor.detach().clone()) for tensor in tensors]
        self._grads = [(param, param.grad) for param in step.params()]

    @contextmanager
    def afterwards(self) -> Iterator[None]:
        states = [generator.get_state() for generator in self._generators]
        cuda_devices = [self._device] if self._device.type == "cuda" else []
        try:
            with torch.random.fork_rng(cuda_devices):
                yield
        finally:
            for generator, state in zip(self._generators, states, strict=True):
                generator.set_state(state)
            for place in self._places:
                place.put(place.before)
            for tensor, saved in self._tensors:
                tensor.copy_(saved)
            for param, grad in self._grads:
                param.grad = grad


def _refuse_several_devices(params: list[Tensor]) -> None:
    devices = {param.device for param in params}
    if len(devices) != 1:
        raise ValueError(f"capture_step needs all parameters on one device, not on {devices}")
