"""Captures forward, backward and the optimizer's step in one CUDA graph."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ._torch import private
from .optimizers.base import BaseOptimizer
from .optimizers.in_backward import InBackwardOptimizer
from .optimizers.wrapper import Wrapper

# Each graph keeps its own activations and gradients, so only a few batch shapes are remembered.
_GRAPHS_KEPT = 4
_GRAPH_DEVICE = "cuda"
_get_device, _get_grad, _is_training, _requires_grad = map(
    attrgetter, ("device", "grad", "training", "requires_grad")
)


def capture_step(
    loss_fn: Callable[..., Tensor],
    model: nn.Module,
    optimizer: Optimizer,
    *,
    accumulate: int = 1,
    scaler: torch.amp.GradScaler | None = None,
    warmup: int = 3,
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
        warmup: Forward and backward passes before each capture. DDP needs 11.
    """
    return _TrainingStep(loss_fn, model, optimizer, accumulate, scaler, warmup)


@dataclass
class _Graph:
    graph: torch.cuda.CUDAGraph
    inputs: list[Any]
    loss: Tensor
    grads: list[Tensor | None]
    memory: list[object]


class _ModuleWatch:
    """A model's modules and tensors. A walk takes milliseconds, so it waits for a change."""

    _params: list[Tensor]
    _tensors: list[Tensor]

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._walk()

    def describe(self, params: list[Tensor]) -> list[Any]:
        found = self._contents()
        if len(found) != len(self._seen) or not all(map(is_, found, self._seen)):
            self._walk()
        if len(params) != len(self._params) or not all(map(is_, params, self._params)):
            tensors = chain(params, self._model.parameters(), self._model.buffers())
            self._params, self._tensors = params, list({id(t): t for t in tensors}.values())
        return [
            self._ids,
            list(map(_is_training, self._modules)),
            list(map(Tensor.data_ptr, self._tensors)),
            list(map(_requires_grad, self._tensors)),
        ]

    def _walk(self) -> None:
        self._modules = list(self._model.modules())
        self._ids = list(map(id, self._modules))
        self._registries = [d for module in self._modules for d in private.registries(module)]
        self._seen = self._contents()
        self._params, self._tensors = [], []

    def _contents(self) -> list[Any]:
        return list(chain.from_iterable(map(dict.values, filter(None, self._registries))))


class _TrainingStep:
    def __init__(
        self,
        loss_fn: Callable[..., Tensor],
        model: nn.Module,
        optimizer: Optimizer,
        accumulate: int,
        scaler: torch.amp.GradScaler | None,
        warmup: int,
    ) -> None:
        if not isinstance(optimizer, BaseOptimizer) or (
            isinstance(optimizer, Wrapper) and optimizer._core is None
        ):
            raise TypeError("capture_step needs an optimizer from compiled_optim: see convert()")
        for name, count in (("accumulate", accumulate), ("warmup", warmup)):
            if not isinstance(count, int) or count < 1:
                raise ValueError(f"{name} must be a whole number, at least 1, not {count!r}")
        self._loss_fn, self._model, self._optimizer = loss_fn, model, optimizer
        self._accumulate, self._warmup = accumulate, warmup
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
        self._modules = _ModuleWatch(model)
        self._captured_for: list[Any] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if self._accumulate > 1 and any(layer._steps_in_backward() for layer in self._layers):
            raise ValueError("an optimizer that steps in backward cannot accumulate gradients")
        leaves, structure = private.tree_flatten((args, kwargs))
        engine, job = self._optimizer._engine_and_job()
        params = job.params()
        if len(devices := set(map(_get_device, params))) != 1:
            raise ValueError(f"capture_step needs all parameters on one device, not on {devices}")
        device = devices.pop()
        # Made on every device, so that a batch that a graph cannot take is always refused.
        key = (str(structure), *map(_signature, leaves))
        if device.type != _GRAPH_DEVICE:
            return self._train([_on(device, leaf) for leaf in leaves], structure)

        if not engine.fits(job):
            self._graphs.clear()
        circumstances = [engine.fingerprint(job), *self._circumstances(params)]
        if circumstances != self._captured_for:
            self._graphs.clear()
            self._captured_for = circumstances

        with torch.cuda.device(device):
            captured = self._graphs.pop(key, None) or self._capture(leaves, structure, device)
            self._graphs[key] = captured
            for static, leaf in zip(captured.inputs, leaves, strict=True):
                if isinstance(leaf, Tensor):
                    static.detach().copy_(leaf.detach(), non_blocking=True)
            captured.graph.replay()
        if not all(map(is_, map(_get_grad, params), captured.grads)):
            for param, grad in zip(params, captured.grads, strict=True):
                param.grad = grad
        torch.autograd.graph.increment_version(params)
        private.note_step_for_schedulers(self._optimizer)
        return captured.loss.clone()

    def _circumstances(self, params: list[Tensor]) -> list[Any]:
        """All that a graph has frozen, beyond the engine and the batch's form."""
        return [
            self._modules.describe(params),
            [layer._steps_in_backward() for layer in self._layers],
            torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        ]

    def _capture(self, leaves: list[Any], structure: Any, device: torch.device) -> _Graph:
        if len(self._graphs) == _GRAPHS_KEPT:
            del self._graphs[next(iter(self._graphs))]
        inputs = [_on(device, leaf, copy=True) for leaf in leaves]
        engine, job = self._optimizer._engine_and_job()
        stream = torch.cuda.Stream(device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream), self._leaving_no_trace(device):
            for _ in range(self._warmup):
                self._backward(inputs, structure)
        torch.cuda.current_stream().wait_stream(stream)

        self._zero_grad()
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as a DataLoader's that pins memory, may go on using CUDA.
        capturing = torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local")
        with engine.lending_to_graph() as memory, capturing:
            loss = self._train(inputs, structure)
        return _Graph(graph, inputs, loss, [param.grad for param in job.params()], memory)

    @contextmanager
    def _leaving_no_trace(self, device: torch.device) -> Iterator[None]:
        buffers = [(buffer, buffer.clone()) for buffer in self._model.buffers()]
        hooks = [layer._backward_hooks for layer in self._layers if layer._backward_hooks]
        for hook in hooks:
            hook.paused = True
        try:
            with torch.random.fork_rng([device]):
                yield
        finally:
            for hook in hooks:
                hook.paused = False
            with torch.no_grad():
                for buffer, saved in buffers:
                    buffer.copy_(saved)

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
        losses = []
        for share, part in _split(leaves, self._accumulate):
            args, kwargs = private.tree_unflatten(part, structure)
            with torch.enable_grad():
                loss = self._loss_fn(*args, **kwargs)
                if not isinstance(loss, Tensor) or loss.numel() != 1:
                    raise TypeError("loss_fn must return the loss, as a tensor with one element")
                loss = loss if share == 1 else loss * share
                (self._scaler.scale(loss) if self._scaler else loss).backward()
            losses.append(loss.detach())
        return sum(losses[1:], losses[0])


def _split(leaves: list[Any], parts: int) -> Iterator[tuple[float, list[Any]]]:
    """Yield each part of the batch, with its share of the examples."""
    if parts == 1:
        yield 1, leaves
        return
    batched = [isinstance(leaf, Tensor) and leaf.ndim > 0 for leaf in leaves]
    sizes = {len(leaf) for leaf, is_batched in zip(leaves, batched, strict=True) if is_batched}
    if len(sizes) != 1:
        raise ValueError(f"accumulate needs tensors with one first dimension, not {sorted(sizes)}")
    size = sizes.pop()
    for index in range(parts):
        start, end = size * index // parts, size * (index + 1) // parts
        if end > start:
            part = [x[start:end] if cut else x for x, cut in zip(leaves, batched, strict=True)]
            yield (end - start) / size, part


def _on(device: torch.device, leaf: Any, copy: bool = False) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    return leaf.detach().to(device, copy=copy, non_blocking=device.type == "cuda")


def _signature(leaf: Any) -> Hashable:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype
    if leaf is None or isinstance(leaf, bool | int | float | str | torch.dtype):
        return repr(leaf)
    raise TypeError(
        f"a graph cannot follow a {type(leaf).__name__} in the batch: pass tensors, numbers and "
        "strings, in plain lists, tuples and dicts"
    )
