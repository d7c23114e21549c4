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
    # Copies, by the tensor's place among all specs: a sparse step's time depends on the rows.
    sparse_gradients: dict[int, Tensor]

    @property
    def specs(self) -> list[Tensor]:
        return [spec for group in self.groups for spec in group.specs]


def take_snapshot(optimizer: Optimizer) -> Snapshot:
    params = [p for group in optimizer.param_groups for p in group["params"]]
    gradients = {p: grad for p in params if (grad := p.grad) is not None}

    def updated(candidates: list[Tensor]) -> list[Tensor]:
        # Some optimizers free the gradients as they step.
        return [p for p in candidates if (p in gradients if gradients else p.requires_grad)]

    return Snapshot(
        groups=[
            Group(specs_from_tensors(_tensors_in(updated(group["params"]))), _options(group))
            for group in optimizer.param_groups
        ],
        defaults=_options(optimizer.defaults),
        devices={p.device for p in params},
        tensors=len(params),
        parameter_bytes=byte_count(_tensors_in(params)),
        state_bytes=state_bytes(optimizer),
        sparse_gradients={
            place: gradients[p].detach().clone()
            for place, p in enumerate(updated(params))
            if p in gradients and gradients[p].layout != torch.strided
        },
    )


def state_bytes(optimizer: Optimizer) -> int:
    return byte_count(_tensors_in(optimizer.state))


def _tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [local_shard(value)]
    if isinstance(value, dict):
        value = list(value.values())  # in one go: another thread may be adding state
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return []


def _options(options: dict[str, Any]) -> dict[str, Any]:
    # A tensor stays one, since some of torch's forms refuse it.
    def copied(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(copied, value))
        return value.detach().clone() if isinstance(value, Tensor) else value

    return {k: copied(v) for k, v in options.items() if k not in ("params", "param_names")}
