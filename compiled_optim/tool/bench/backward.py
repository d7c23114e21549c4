"""A backward pass that only hands over ready gradients, to time rules that step inside one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .shapes import Workload, drop_gradients
from .timing import Contender


class _HandOver(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor | None], *params: Tensor) -> Tensor:
        ctx.gradients = gradients
        return params[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *unused: Tensor) -> tuple[Tensor | None, ...]:
        # Autograd copies a gradient that anything else still refers to.
        gradients = ctx.gradients
        ctx.gradients = None
        return (None, *gradients)


def backward_stepping(
    step: Callable[[Tensor], object], params: Sequence[Tensor], workload: Workload
) -> Contender:
    """A contender that times `step(loss)`, which runs backward and updates the weights."""
    losses: list[Tensor] = []

    def forward() -> None:
        workload.give_gradients(params)
        losses.append(_HandOver.apply([param.grad for param in params], *params))
        drop_gradients(params)

    return Contender(lambda: step(losses[0]), forward, losses.clear)
