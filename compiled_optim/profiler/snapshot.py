"""A description of an optimizer that keeps none of its tensors alive."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from compiled_optim._torch.private import local_shard
from compiled_optim.bench.shapes import byte_count, specs_from_tensors


@dataclass(frozen=True)
class Group:
    """The tensors of one parameter group that had gradients, as meta tensors, and its options."""

    specs: list[Tensor]
    options: dict[str, Any]


@dataclass(frozen=True)
class Snapshot:
    groups: list[Group]
    defaults: dict[str, Any]
    devices: set[torch.device]
    tensors: int
    parameter_bytes: int
    state_bytes: int
    sparse_gradients: bool


def take_snapshot(optimizer: Optimizer) -> Snapshot:
    params = [p for group in optimizer.param_groups for p in group["params"]]
    gradients = [p.grad for p in params if p.grad is not None]

    def is_updated(param: Tensor) -> bool:
        # Some optimizers free the gradients as they step.
        return param.grad is not None if gradients else param.requires_grad

    return Snapshot(
        groups=[
            Group(specs_from_tensors(_tensors_in(list(filter(is_updated, g["params"])))), _plain(g))
            for g in optimizer.param_groups
        ],
        defaults=_plain(optimizer.defaults),
        devices={p.device for p in params},
        tensors=len(params),
        parameter_bytes=byte_count(_tensors_in(params)),
        state_bytes=byte_count(_tensors_in(optimizer.state)),
        sparse_gradients=any(gradient.layout != torch.strided for gradient in gradients),
    )


def _tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [local_shard(value)]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return []


def _plain(options: dict[str, Any]) -> dict[str, Any]:
    def number(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(number, value))
        return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value

    return {k: number(v) for k, v in options.items() if k not in ("params", "param_names")}
