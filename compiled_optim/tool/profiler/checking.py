"""Repeats one of the script's steps with torch's code on copies, to compare ours with it."""

import copy
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from compiled_optim._torch.private import local_shard
from compiled_optim.integrations.switch import paused

# torch's rules treat each tensor by itself, so the smaller ones can stand for all.
_MOST_ELEMENTS = 2**22
# As a share of the step. torch's Muon iterates in bfloat16.
_TOLERANCE, _MUONS_TOLERANCE = 1e-3, 0.1
Step = Callable[[Optimizer], object]


class Rehearsal:
    """torch's step on copies of some weights, with their present gradients and state."""

    def __init__(self, optimizer: Optimizer, torchs: type[Optimizer], step: Step) -> None:
        self._optimizer, self._torchs, self._step = optimizer, torchs, step
        self._params = _sample(optimizer)
        self._before = [param.detach().clone() for param in self._params]
        self._expected = self._stepped({})

    def can_be_fused(self) -> bool:
        """Whether the script could add `fused=True`. Ask before its own step."""
        if any(group.get("fused", True) for group in self._optimizer.param_groups):
            return False
        try:
            self._stepped({"fused": True})
        except (RuntimeError, TypeError):  # it takes only some devices, dtypes and layouts
            return False
        return True

    def agrees(self) -> bool:
        """Whether the script's weights are now where torch's step would have left them."""
        share = _MUONS_TOLERANCE if self._torchs is torch.optim.Muon else _TOLERANCE
        for param, before, expected in zip(self._params, self._before, self._expected, strict=True):
            rounding = 2 * torch.finfo(param.dtype).eps * _norm(expected)
            if param.itemsize == 2:  # torch rounds after each operation
                share = max(share, 0.1)
            if _norm(param.detach() - expected) > share * _norm(expected - before) + rounding:
                return False
        return True

    def _stepped(self, options: dict[str, Any]) -> list[Tensor]:
        original, state = self._optimizer, defaultdict[Tensor, Any](dict)
        copies = {param: param.detach().clone() for param in self._params}
        for param, weight in copies.items():
            assert param.grad is not None
            weight.grad = param.grad.detach().clone()
            entry = original.state.get(param, {})
            state[weight] = {k: v.clone() if torch.is_tensor(v) else v for k, v in entry.items()}
            if options and "step" in entry:
                state[weight]["step"] = state[weight]["step"].to(weight.device)
        groups = [
            {**group, **options, "params": [copies[p] for p in group["params"] if p in copies]}
            for group in original.param_groups
        ]
        twin = object.__new__(self._torchs)
        scaling = {k: v for k, v in vars(original).items() if k in ("grad_scale", "found_inf")}
        members = {"defaults": copy.copy(original.defaults), "state": state, "param_groups": groups}
        with paused():
            twin.__setstate__(members | scaling)
        self._step(twin)
        return [*copies.values()]


def _sample(optimizer: Optimizer) -> list[Tensor]:
    params = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    chosen, elements = list[Tensor](), 0
    for param in sorted(params, key=Tensor.numel):
        elements += param.numel()
        if chosen and elements > _MOST_ELEMENTS:
            break
        chosen.append(param)
    return chosen


def _norm(tensor: Tensor) -> float:
    return float(local_shard(tensor).abs().double().norm())
