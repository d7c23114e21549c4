"""The training step that `capture_step` returns, and the graphs that it keeps."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._torch import parallel, private
from ..optimizers.base import BaseOptimizer
from ..optimizers.in_backward import InBackwardOptimizer
from ..optimizers.wrapper import Wrapper
from . import batch, streams
from .modules import ModuleWatch
from .ranks import Peers

# Each graph keeps its own activations and gradients, so only a few batch shapes are remembered.
_GRAPHS_KEPT = 4
_GRAPH_DEVICE = "cuda"
_get_device, _get_grad = attrgetter("device"), attrgetter("grad")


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
    it does the same work without one. Step a scheduler after each call, as usual.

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


@dataclass
class _Graph:
    graph: torch.cuda.CUDAGraph
    statics: list[Any]
    loss: Tensor
    grads: list[Tensor | None]
    memory: list[object]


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
        if not isinstance(optimizer, BaseOptimizer) or (
            isinstance(optimizer, Wrapper) and optimizer._core is None
        ):
            raise TypeError("capture_step needs an optimizer from compiled_optim: see convert()")
        for name, count in (("accumulate", accumulate), ("warmup", warmup)):
            if not isinstance(count, int) or count < 1:
                raise ValueError(f"{name} must be a whole number, at least 1, not {count!r}")
        if group is not None and not isinstance(group, torch.distributed.ProcessGroup):
            raise TypeError(f"process_group must be a group that this rank is in, not {group!r}")
        self._loss_fn, self._model, self._optimizer = loss_fn, model, optimizer
        self._accumulate, self._warmup, self._group = accumulate, warmup, group
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        if self._scaler and not getattr(optimizer, private.AMP_SCALING_FLAG):
            raise ValueError(
                "GradScaler reads the host unless the optimizer has fused_unscale=True"
            )

        self._layers: list[BaseOptimizer] = [optimizer]
        while isinstance(outer := self._layers[-1], Wrapper):
            assert isinstance(outer.optim, BaseOptimizer)
            self._layers.append(outer.optim)
        if isinstance(core := self._layers[-1], InBackwardOptimizer) and not core._backward_hooks:
            core.init()
        self._graphs: dict[Hashable, _Graph] = {}
        self._modules = ModuleWatch(model)
        self._captured_for: list[Any] = []
        self._peers = Peers(model, [], [], None)

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        self._optimizer._check_ready()
        if any(hooks.is_accumulating for hooks in self._hooks()):
            raise RuntimeError("each call is a whole step: pass accumulate=, not accumulating()")
        leaves, structure, nesting = batch.flatten(args, kwargs)
        engine, inputs = self._optimizer._engine_and_inputs()
        params = inputs.params()
        # A weight that changes device also makes the graphs stale, so a replay looks at only one.
        device = _device_of(params[:1] if self._graphs else params)
        # Made on every device, so that a batch that a graph cannot take is always refused.
        form = (nesting, *map(batch.signature, leaves))
        wrappers = parallel.wrappers_of(params)
        if device.type != _GRAPH_DEVICE:
            self._forget()
            if parallel.is_initialized():
                self._find_peers(params, wrappers)
            return self._train([batch.on(device, leaf) for leaf in leaves], structure)

        if not (fits := engine.fits(inputs)) and self._graphs:
            self._forget()
        circumstances = [engine.fingerprint(inputs, fits), wrappers, *self._circumstances(params)]
        if is_stale := circumstances != self._captured_for:
            device = _device_of(params)
            self._find_peers(params, wrappers)
        is_stale, all_forms = self._peers.agree(is_stale, hash(form))
        if is_stale:
            self._forget()

        with torch.cuda.device(device):
            key = (form, all_forms)
            if (captured := self._graphs.pop(key, None)) is None:
                # Should this fail on one rank alone, its next call makes all of them start over.
                self._captured_for = []
                captured = self._capture(leaves, structure, device)
                self._captured_for = circumstances
            self._graphs[key] = captured
            for static, leaf in zip(captured.statics, leaves, strict=True):
                if isinstance(leaf, Tensor):
                    static.detach().copy_(leaf.detach(), non_blocking=True)
            captured.graph.replay()
        if not all(map(is_, map(_get_grad, params), captured.grads)):
            for param, grad in zip(params, captured.grads, strict=True):
                param.grad = grad
        engine.after_replay(inputs)
        private.note_step_for_schedulers(self._optimizer)
        return captured.loss.clone()

    def _circumstances(self, params: list[Tensor]) -> list[Any]:
        """All that a graph has frozen, beyond the engine, the wrappers and the batch's form."""
        return [
            self._modules.describe(params),
            [layer._steps_in_backward() for layer in self._layers],
            torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        ]

    def _hooks(self) -> list[Any]:
        return [layer._backward_hooks for layer in self._layers if layer._steps_in_backward()]

    def _forget(self) -> None:
        self._graphs.clear()
        self._captured_for = []

    def _find_peers(self, params: list[Tensor], wrappers: list[Any]) -> None:
        for hooks in self._hooks():
            hooks.refuse_wrappers()
        self._peers = Peers(self._model, params, wrappers, self._group)

    def _capture(self, leaves: list[Any], structure: Any, device: torch.device) -> _Graph:
        if len(self._graphs) == _GRAPHS_KEPT:
            del self._graphs[next(iter(self._graphs))]
        statics = [batch.on(device, leaf, copy=True) for leaf in leaves]
        engine, inputs = self._optimizer._engine_and_inputs()
        passes = max(self._warmup, self._peers.prepare(device, is_first=not self._graphs))
        with self._leaving_no_trace(device):
            stream = streams.find_stream(
                lambda: self._backward(statics, structure),
                {*inputs.params(), *self._model.parameters()},
                torch.cuda.Stream(device),
            )
            with streams.beside(stream):
                for _ in range(passes - 1):
                    self._backward(statics, structure)

        graph = torch.cuda.CUDAGraph()
        # Other threads, such as a DataLoader's that pins memory, may go on using CUDA.
        capturing = torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local")
        with engine.lending_to_graph() as memory, capturing:
            loss = self._train(statics, structure)
        return _Graph(graph, statics, loss, [param.grad for param in inputs.params()], memory)

    @contextmanager
    def _leaving_no_trace(self, device: torch.device) -> Iterator[None]:
        buffers = [(buffer, buffer.clone()) for buffer in self._model.buffers()]
        try:
            with self._without_stepping(), torch.random.fork_rng([device]):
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
        if len(earlier) + 1 < self._accumulate and self._peers.exchange_in_every_pass:
            raise ValueError(
                f"accumulate={self._accumulate} needs at least as many examples, not "
                f"{len(earlier) + 1}: each pass of this model runs collectives on every rank"
            )
        with self._without_stepping(), self._peers.accumulating():
            losses = [self._pass(share, part, structure) for share, part in earlier]
        losses.append(self._pass(*last, structure))
        return sum(losses[1:], losses[0])

    def _pass(self, share: float, leaves: list[Any], structure: Any) -> Tensor:
        args, kwargs = private.tree_unflatten(leaves, structure)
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
