"""The update that `capture_step` writes: zero_grad, forward, backward and step."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from compiled_optim._torch import parallel
from compiled_optim.core.base import BaseOptimizer
from compiled_optim.integrations.parameters import params_of

from . import microbatches
from .control.ranks import Peers
from .engines import engine_side, layers_of


class TrainingStep:
    """The function that is graphed. It is traced like the user's own code."""

    def __init__(
        self,
        loss_fn: Callable[..., Tensor],
        model: nn.Module,
        optimizer: Any,
        accumulate: int,
        scaler: torch.amp.GradScaler | None,
        group: Any,
    ) -> None:
        self.loss_fn = loss_fn
        self.model = model
        self.optimizer = optimizer
        self._accumulate = accumulate
        self._scaler = scaler
        self._group = group
        own = engine_side(optimizer)
        assert own is not None
        self.layers: list[Any] = layers_of(own)

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if self._scaler is None:
            loss = self.optimizer.step(lambda: self._backward(args, kwargs))
        else:
            loss = self._backward(args, kwargs)
            takes_loss = self.layers[-1]._takes_loss
            self._scaler.step(self.optimizer, **({"loss": loss} if takes_loss else {}))
            self._scaler.update()
        if self.hooks():  # they leave no gradient, except in a warm-up that takes no step
            self.optimizer.zero_grad()
        return loss  # type: ignore[no-any-return]

    def hooks(self) -> list[Any]:
        own = [layer for layer in self.layers if isinstance(layer, BaseOptimizer)]
        return [layer._backward_hooks for layer in own if layer._steps_in_backward()]

    def params(self) -> list[Tensor]:
        """Also those that the optimizer does not hold."""
        params = [*params_of(self.optimizer), *self.model.parameters()]
        return [*{id(param): param for param in params}.values()]

    @contextmanager
    def without_stepping_in_backward(self) -> Iterator[None]:
        with ExitStack() as stack:
            for hooks in self.hooks():
                stack.enter_context(hooks.accumulating())
            yield

    def _backward(self, args: Any, kwargs: Any) -> Tensor:
        self.model.zero_grad()
        self.optimizer.zero_grad()
        if parallel.is_initialized():
            for hooks in self.hooks():
                hooks.refuse_wrappers()
        if self._accumulate == 1:
            return self._pass(1, args, kwargs)
        # DDP and the optimizer's hooks act only in the last pass.
        *earlier, last = microbatches.split(args, kwargs, self._accumulate)
        peers = Peers(self.model.modules(), self.params(), self._group)
        if len(earlier) + 1 < self._accumulate and peers.exchange_in_every_pass:
            raise ValueError(
                f"accumulate={self._accumulate} needs at least as many examples, not "
                f"{len(earlier) + 1}: each pass of this model runs collectives on every rank"
            )
        with self.without_stepping_in_backward(), peers.accumulating():
            losses = [self._pass(*part) for part in earlier]
        losses.append(self._pass(*last))
        return sum(losses[1:], losses[0])

    def _pass(self, share: float, args: Any, kwargs: Any) -> Tensor:
        with torch.enable_grad():
            loss = self.loss_fn(*args, **kwargs)
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                raise TypeError("loss_fn must return the loss, as a tensor with one element")
            loss = loss if share == 1 else loss * share
            (self._scaler.scale(loss) if self._scaler else loss).backward()
        return loss.detach()
