"""The optimizers that the demo compares, each with its learning rate and dtype."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from compiled_optim._torch.muon import muon_without_bfloat16
from compiled_optim.devices import kind_of
from compiled_optim.integrations.create import create
from compiled_optim.optimizers import AdamW, Lamb

# Returns optimizers that between them update every weight of the model.
MakeOptimizers = Callable[[nn.Module], list[Optimizer]]
# With its updates as large as AdamW's, Muon can share a learning rate with the AdamW groups.
MUON_OPTIONS: dict[str, Any] = {"weight_decay": 0.01, "adjust_lr_fn": "match_rms_adamw"}


@dataclass(frozen=True)
class Recipe:
    make_optimizers: MakeOptimizers
    max_lr: float
    dtype: torch.dtype = torch.float32
    # The name of the recipe whose step time this one's is compared with.
    peer: str | None = None
    # OneCycleLR would cycle the momentum of torch's Muon, but only the betas of ours.
    cycle_momentum: bool = True


def muon_dtype(device: torch.device) -> torch.dtype:
    """The dtype in which both Muons orthogonalize their updates.

    A device without bfloat16 arithmetic would spend nearly all of the step on emulating it.
    """
    return torch.bfloat16 if kind_of(device).has_bf16(device) else torch.float32


class Float32Muon(torch.optim.Muon):
    """torch's Muon without its cast to bfloat16."""

    def step(self, closure: Any = None) -> Any:
        with muon_without_bfloat16():
            return super().step(closure)


def single(optimizer: Callable[..., Optimizer], **options: Any) -> MakeOptimizers:
    return lambda model: [optimizer(model.parameters(), **options)]


def our_muon(model: nn.Module) -> list[Optimizer]:
    dtype = muon_dtype(next(model.parameters()).device)
    return [create("muon", model, ns_dtype=dtype, **MUON_OPTIONS)]


def torch_muon_and_adamw(model: nn.Module) -> list[Optimizer]:
    """torch's Muon takes only matrices, so the other groups of `create` need an AdamW."""
    muon_groups, adamw_groups = [], []
    for group in create("muon", model, compile=False, **MUON_OPTIONS).param_groups:
        shared = {key: group[key] for key in ("params", "lr", "weight_decay")}
        if group["use_muon"]:
            muon_groups.append(shared | {key: group[key] for key in ("momentum", "adjust_lr_fn")})
        else:
            adamw_groups.append(shared | {key: group[key] for key in ("betas", "eps")})
    dtype = muon_dtype(next(model.parameters()).device)
    muon_class = Float32Muon if dtype == torch.float32 else torch.optim.Muon
    return [muon_class(muon_groups), torch.optim.AdamW(adamw_groups, fused=True)]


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
