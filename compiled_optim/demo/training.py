"""Trains one copy of the transformer per optimizer, from the same weights on the same batches."""

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call
from torch.nn.functional import cross_entropy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import OneCycleLR

from compiled_optim.bench.timing import Contender
from compiled_optim.demo.model import Transformer
from compiled_optim.demo.text import sample_windows
from compiled_optim.optimizers import AdamW, Lamb

BATCH = 16
RECENT_STEPS = 10


@dataclass(frozen=True)
class Recipe:
    optimizer: Callable[..., Optimizer]
    options: Mapping[str, Any]
    max_lr: float
    dtype: torch.dtype = torch.float32
    peer: str | None = None  # the recipe whose step this one's is compared with


SPEED_RECIPES = {
    "Lamb": Recipe(Lamb, {}, 2e-2, peer="Lamb, compile=False"),
    "Lamb, compile=False": Recipe(Lamb, {"compile": False}, 2e-2),
    "AdamW": Recipe(AdamW, {}, 6e-3, peer="torch AdamW, fused"),
    "torch AdamW, fused": Recipe(torch.optim.AdamW, {"fused": True}, 6e-3),
}
# At a fine-tuning learning rate, many updates are smaller than bfloat16 can hold.
PRECISION_RECIPES = {
    "float32": Recipe(AdamW, {}, 3e-4),
    **{
        f"bfloat16, {precision}": Recipe(AdamW, {"precision": precision}, 3e-4, torch.bfloat16)
        for precision in ("native", "stochastic", "master")
    },
}


class Run:
    def __init__(self, recipe: Recipe, tokens: Tensor, steps: int, device: torch.device) -> None:
        torch.manual_seed(0)
        self.model = Transformer().to(device, recipe.dtype)
        self.optimizer = recipe.optimizer(self.model.parameters(), **recipe.options)
        self.scheduler = OneCycleLR(self.optimizer, recipe.max_lr, total_steps=steps)
        self.losses: list[float] = []
        self._tokens, self._device = tokens, device
        self._generator = torch.Generator().manual_seed(0)

    @property
    def recent_loss(self) -> float:
        return statistics.fmean(self.losses[-RECENT_STEPS:])

    def contender(self) -> Contender:
        """One training iteration, of which the optimizer's step is timed."""
        return Contender(self.optimizer.step, self._backward, self.scheduler.step)

    def _backward(self) -> None:
        self.optimizer.zero_grad()
        windows = sample_windows(self._tokens, BATCH, self._generator).to(self._device)
        weights: dict[str, Tensor] = dict(self.model.named_parameters())
        if self._device.type == "cpu":  # most CPUs multiply bfloat16 matrices very slowly
            weights = {name: weight.float() for name, weight in weights.items()}
        logits = functional_call(self.model, weights, windows[:, :-1])
        loss = cross_entropy(logits.float().flatten(0, 1), windows[:, 1:].flatten())
        loss.backward()
        self.losses.append(loss.item())
