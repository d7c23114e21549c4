"""Trains one copy of the transformer per optimizer, from the same weights on the same batches."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import cross_entropy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import OneCycleLR

import compiled_optim as co
from compiled_optim.optimizers import AdamW, Lamb
from compiled_optim.tool.bench.timing import Contender

from .model import Transformer
from .text import sample_windows

BATCH = 16
RECENT_STEPS = 10


Builder = Callable[[nn.Module], list[Optimizer]]
# With its updates as large as AdamW's, Muon can share a learning rate with the AdamW groups.
MUON_OPTIONS: dict[str, Any] = {"weight_decay": 0.01, "adjust_lr_fn": "match_rms_adamw"}


@dataclass(frozen=True)
class Recipe:
    optimizers: Builder  # between them they step every weight
    max_lr: float
    dtype: torch.dtype = torch.float32
    peer: str | None = None  # the recipe whose step this one's is compared with
    # OneCycleLR would cycle the momentum of torch's Muon, but only the betas of ours.
    cycle_momentum: bool = True


def single(optimizer: Callable[..., Optimizer], **options: Any) -> Builder:
    return lambda model: [optimizer(model.parameters(), **options)]


def our_muon(model: nn.Module) -> list[Optimizer]:
    return [co.create("muon", model, **MUON_OPTIONS)]


def torch_muon_and_adamw(model: nn.Module) -> list[Optimizer]:
    """The pair that torch needs for the groups that `create` makes."""
    groups = co.create("muon", model, compile=False, **MUON_OPTIONS).param_groups

    def own(use_muon: bool, *options: str) -> list[dict[str, Any]]:
        keys = ("params", "lr", "weight_decay", *options)
        return [{key: g[key] for key in keys} for g in groups if g["use_muon"] == use_muon]

    return [
        torch.optim.Muon(own(True, "momentum", "adjust_lr_fn")),
        torch.optim.AdamW(own(False, "betas", "eps"), fused=True),
    ]


SPEED_RECIPES = {
    "Lamb": Recipe(single(Lamb), 2e-2, peer="Lamb, compile=False"),
    "Lamb, compile=False": Recipe(single(Lamb, compile=False), 2e-2),
    "AdamW": Recipe(single(AdamW), 6e-3, peer="torch AdamW, fused"),
    "torch AdamW, fused": Recipe(single(torch.optim.AdamW, fused=True), 6e-3),
    "Muon": Recipe(our_muon, 6e-3, peer="torch Muon + AdamW", cycle_momentum=False),
    "torch Muon + AdamW": Recipe(torch_muon_and_adamw, 6e-3, cycle_momentum=False),
}
# At a fine-tuning learning rate, many updates are smaller than bfloat16 can hold.
PRECISION_RECIPES = {
    "float32": Recipe(single(AdamW), 3e-4),
    "bfloat16, native": Recipe(single(AdamW, precision="native"), 3e-4, torch.bfloat16),
    "bfloat16, default": Recipe(single(AdamW), 3e-4, torch.bfloat16),
    "bfloat16, master": Recipe(single(AdamW, precision="master"), 3e-4, torch.bfloat16),
}


class Run:
    def __init__(self, recipe: Recipe, tokens: Tensor, steps: int, device: torch.device) -> None:
        torch.manual_seed(0)
        self.model = Transformer().to(device, recipe.dtype)
        self.optimizers = recipe.optimizers(self.model)
        self.schedulers = [
            OneCycleLR(optimizer, recipe.max_lr, steps, cycle_momentum=recipe.cycle_momentum)
            for optimizer in self.optimizers
        ]
        self.losses: list[float] = []
        self._tokens, self._device = tokens, device
        self._generator = torch.Generator().manual_seed(0)

    @property
    def recent_loss(self) -> float:
        return statistics.fmean(self.losses[-RECENT_STEPS:])

    def contender(self) -> Contender:
        """One training iteration, of which the optimizer's step is timed."""
        return Contender(self._step, self._backward, self._schedule)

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
