"""Trains one copy of the transformer per optimizer, from the same weights on the same batches."""

import statistics

import torch
from torch import Tensor
from torch.func import functional_call
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import OneCycleLR

from compiled_optim.tool.bench.timing import Contender

from .model import Transformer
from .recipes import Recipe
from .text import sample_windows

BATCH = 8
RECENT_STEPS = 10


class TrainingRun:
    """One copy of the model, with its optimizers, schedulers and losses."""

    def __init__(self, recipe: Recipe, tokens: Tensor, steps: int, device: torch.device) -> None:
        torch.manual_seed(0)
        self.model = Transformer().to(device, recipe.dtype)
        self.optimizers = recipe.make_optimizers(self.model)
        self.schedulers = [
            OneCycleLR(optimizer, recipe.max_lr, steps, cycle_momentum=recipe.cycle_momentum)
            for optimizer in self.optimizers
        ]
        self.losses: list[float] = []
        self._tokens = tokens
        self._device = device
        self._generator = torch.Generator().manual_seed(0)

    @property
    def recent_loss(self) -> float:
        return statistics.fmean(self.losses[-RECENT_STEPS:])

    def contender(self) -> Contender:
        """One training iteration, of which the optimizer's step is timed."""
        return Contender(run=self._step, before=self._backward, after=self._schedule)

    def _step(self) -> None:
        for optimizer in self.optimizers:
            optimizer.step()

    def _schedule(self) -> None:
        for scheduler in self.schedulers:
            scheduler.step()

    def _backward(self) -> None:
        self.model.zero_grad()
        windows = sample_windows(self._tokens, BATCH, self._generator).to(self._device)
        weights: dict[str, Tensor] = dict(self.model.named_parameters())
        if self._device.type == "cpu":  # most CPUs multiply bfloat16 matrices very slowly
            weights = {name: weight.float() for name, weight in weights.items()}
        logits = functional_call(self.model, weights, windows[:, :-1])
        loss = cross_entropy(logits.float().flatten(0, 1), windows[:, 1:].flatten())
        loss.backward()
        self.losses.append(loss.item())
