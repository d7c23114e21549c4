"""The training step that `capture_step` returns."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._torch import parallel, private
from ..optimizers.base import BaseOptimizer
from ..optimizers.in_backward import InBackwardOptimizer
from ..optimizers.wrapper import Wrapper
from . import batch, nests
from .engines import layers_of
from .frozen import Frozen, distinct, params_of
from .graph import Graph
from .ranks import Peers
from .recorders import Recorder
from .update import is_inside_graphed
from .variants import Variant, Variants, check_count

_get_device = attrgetter("device")


def capture_step(
    loss_fn: Callable[..., Tensor],
    model: nn.Module,
    optimizer: Optimizer,
    *,
    accumulate: int = 1,
    scaler: torch.amp.GradScaler | None = None,
    warmup: int = 3,
    process_group: "torch.distributed.ProcessGroup | None" = None,
) -> Callable[..., Tensor]:
    """Return a function that takes a batch, trains on it for one step and returns the loss.

    On CUDA it replays a graph, which it captures again whenever that has become stale. On a CPU
    it does the same work without one. Step a scheduler after each call, as usual. For
    several models or optimizers, or other results than the loss, see `graphed`.

    Args:
        loss_fn: Takes the batch and returns its mean loss. Tensors in the batch may be nested in
            lists, tuples and dicts, and are moved to the model's device.
        model: Every module that `loss_fn` uses; warming up leaves its buffers as they were.
        optimizer: One of this package's.
        accumulate: Split each batch along its first dimension, and add up this many gradients.
        scaler: A GradScaler, for an optimizer with `fused_unscale=True`.
        warmup: Forward and backward passes before each capture. DDP's first gets at least 11.
        process_group: The ranks that must capture together, if `loss_fn` or a hook runs
            collectives of its own. Those of DDP, FSDP, DTensors and SyncBatchNorm are found.
    """
    return _TrainingStep(loss_fn, model, optimizer, accumulate, scaler, warmup, process_group)


class _Shape(Variant):
    def is_intact(self) -> bool:
        return self.frozen is not None and self.frozen.applies() and self.frozen.is_intact()


class _TrainingStep:
    def __init__(
        self,
        loss_fn: Callable[..., Tensor],
        model: nn.Module,
        optimizer: Optimizer,
        accumulate: int,
        scaler: torch.amp.GradScaler | None,
        warmup: int,
        group: Any,
    ) -> None:
        if any(isinstance(each, list | tuple | dict) for each in (loss_fn, model, optimizer)):
            raise TypeError(
                "capture_step takes one loss, one model and one optimizer. For several, write the "
                "whole update as a function, and give that to compiled_optim.graphed"
            )
        if not isinstance(optimizer, BaseOptimizer) or (
            isinstance(optimizer, Wrapper) and optimizer._core is None
        ):
            raise TypeError("capture_step needs an optimizer from compiled_optim: see convert()")
        check_count("accumulate", accumulate)
        check_count("warmup", warmup)
        self._shapes: Variants[_Shape] = Variants(rehearse=False, group=group)
        self._loss_fn, self._model, self._optimizer = loss_fn, model, optimizer
        self._accumulate, self._warmup, self._group = accumulate, warmup, group
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        if self._scaler and not getattr(optimizer, private.AMP_SCALING_FLAG):
            raise ValueError(
                "GradScaler reads the host unless the optimizer has fused_unscale=True"
            )
        if self._scaler:
            # Else `fused=True` would first need the kernels that unscale inside the capture.
            optimizer.fused_unscale = True  # type: ignore[attr-defined]
        self._layers: list[Any] = layers_of(optimizer)
        if isinstance(core := self._layers[-1], InBackwardOptimizer) and not core._backward_hooks:
            core.init()

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        self._optimizer._check_ready()
        if any(hooks.is_accumulating for hooks in self._hooks()):
            raise RuntimeError("each call is a whole step: pass accumulate=, not accumulating()")
        leaves, structure = nests.flatten((args, kwargs))
        # Made on every device, so that a batch that a graph cannot take is always refused.
        form = [structure, *map(batch.signature, leaves)]
        tensors = [leaf.detach() for leaf in leaves if isinstance(leaf, Tensor)]
        params = params_of([self._optimizer])
        # A weight that changes device also makes the graphs stale, so a replay looks at only one.
        device = _device_of(params[:1] if self._shapes.all else params)
        if (recorder := self._shapes.recorder(device)) is None or is_inside_graphed():
            self._shapes.all.clear()
            self._find_peers()
            return self._train([batch.on(device, leaf) for leaf in leaves], structure)
        shape = self._shapes.choose(form, self._find_peers)
        graph, frozen = (shape.graph, shape.frozen) if shape else (None, None)
        if not graph:
            _device_of(params)
            self._optimizer.prepare()
        if not (frozen.engines if frozen else self._optimizer._engine_and_inputs()[0]).can_replay():
            with recorder.warming_up(self._params()):
                return self._train([batch.on(device, leaf) for leaf in leaves], structure)
        if graph:
            return graph.replay(tensors)

        def train(statics: list[Tensor]) -> Tensor:
            given = iter(statics)
            return self._train(
                [next(given) if isinstance(leaf, Tensor) else leaf for leaf in leaves], structure
            )

        passes = max(self._warmup, self._shapes.least_warmup())
        # Should this fail on one rank alone, it is stale in the next call, and all start over.
        shape = self._shapes.add(_Shape(form))
        self._shapes.peers.prepare(device)
        self._warm_up(recorder, passes, leaves, structure)
        frozen = Frozen(device, [self._model], {self._optimizer: 1})
        shape.graph = Graph(recorder, frozen.engines, train, tensors, frozen.params)
        shape.frozen = frozen
        return shape.graph.results()

    def _hooks(self) -> list[Any]:
        return [layer._backward_hooks for layer in self._layers if layer._steps_in_backward()]

    def _params(self) -> list[Tensor]:
        return distinct([*params_of([self._optimizer]), *self._model.parameters()])

    def _find_peers(self) -> None:
        if parallel.is_initialized():
            for hooks in self._hooks():
                hooks.refuse_wrappers()
            self._shapes.peers = Peers(self._model.modules(), self._params(), self._group)

    def _warm_up(self, recorder: Recorder, passes: int, leaves: list[Any], structure: Any) -> None:
        copies = [batch.on(recorder.device, leaf, copy=True) for leaf in leaves]
        with self._leaving_no_trace(recorder.device):
            for _ in range(passes):
                with recorder.warming_up(self._params()):
                    self._backward(copies, structure)
                if recorder.obstacle:
                    raise RuntimeError(recorder.obstacle)

    @contextmanager
    def _leaving_no_trace(self, device: torch.device) -> Iterator[None]:
        buffers = [(buffer, buffer.clone()) for buffer in self._model.buffers()]
        try:
            with (
                self._without_stepping(),
                torch.random.fork_rng([device] * (device.type == "cuda")),
            ):
                yield
        finally:
            self._zero_grad()
            with torch.no_grad():
                for buffer, saved in buffers:
                    buffer.copy_(saved)

    @contextmanager
    def _without_stepping(self) -> Iterator[None]:
        with ExitStack() as stack:
            for hooks in self._hooks():
                stack.enter_context(hooks.accumulating())
            yield

    def _train(self, leaves: list[Any], structure: Any) -> Tensor:
        if self._scaler is None:
            return self._optimizer.step(lambda: self._backward(leaves, structure))  # type: ignore
        loss = self._backward(leaves, structure)
        takes_loss = self._layers[-1]._takes_loss
        self._scaler.step(self._optimizer, **({"loss": loss} if takes_loss else {}))
        self._scaler.update()
        return loss

    def _zero_grad(self) -> None:
        # Also those that the optimizer does not hold: a graph must own every gradient it writes.
        self._model.zero_grad()
        self._optimizer.zero_grad()

    def _backward(self, leaves: list[Any], structure: Any) -> Tensor:
        self._zero_grad()
        # Casts that autocast has cached would be stale weights in a graph.
        torch.clear_autocast_cache()
        *earlier, last = batch.split(leaves, self._accumulate)
        if len(earlier) + 1 < self._accumulate and self._shapes.peers.exchange_in_every_pass:
            raise ValueError(
                f"accumulate={self._accumulate} needs at least as many examples, not "
                f"{len(earlier) + 1}: each pass of this model runs collectives on every rank"
            )
        with self._without_stepping(), self._shapes.peers.accumulating():
            losses = [self._pass(share, part, structure) for share, part in earlier]
        losses.append(self._pass(*last, structure))
        return sum(losses[1:], losses[0])

    def _pass(self, share: float, leaves: list[Any], structure: Any) -> Tensor:
        args, kwargs = nests.unflatten(leaves, structure)
        with torch.enable_grad():
            loss = self._loss_fn(*args, **kwargs)
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                raise TypeError("loss_fn must return the loss, as a tensor with one element")
            loss = loss if share == 1 else loss * share
            (self._scaler.scale(loss) if self._scaler else loss).backward()
        return loss.detach()


def _device_of(params: list[Tensor]) -> torch.device:
    if len(devices := set(map(_get_device, params))) != 1:
        raise ValueError(f"capture_step needs all parameters on one device, not on {devices}")
    return devices.pop()
