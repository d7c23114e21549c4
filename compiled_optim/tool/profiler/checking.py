"""Repeats one of the script's steps with torch's code on copies, to compare ours with it."""

import copy
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from compiled_optim._torch.private import local_shard
from compiled_optim.integrations.parameters import params_of
from compiled_optim.integrations.switch import paused

# torch's rules treat each tensor by itself, so the smaller ones can stand for all.
_MAX_ELEMENTS = 2**22
# Tolerances are shares of the size of the update.
_TOLERANCE = 1e-3
# For 16-bit weights, which torch rounds after each operation, and for its Muon, which uses bf16.
_16_BIT_TOLERANCE = 0.1


class ReferenceStep:
    """torch's step on copies of some weights, with their present gradients and state."""

    def __init__(
        self,
        optimizer: Optimizer,
        torch_class: type[Optimizer],
        torch_step: Callable[[Optimizer], object],
    ) -> None:
        self._optimizer = optimizer
        self._torch_class = torch_class
        self._torch_step = torch_step
        self._params = _sample(optimizer)
        self._before = [param.detach().clone() for param in self._params]
        self._expected = self._step_copies({})

    def can_be_fused(self) -> bool:
        """Whether the script could add `fused=True`. Call this before the script's step."""
        if any(group.get("fused", True) for group in self._optimizer.param_groups):
            return False
        try:
            self._step_copies({"fused": True})
        except (RuntimeError, TypeError):  # it takes only some devices, dtypes and layouts
            return False
        return True

    def agrees(self) -> bool:
        """Whether the script's weights are now where torch's step would have left them."""
        tolerance = _16_BIT_TOLERANCE if self._torch_class is torch.optim.Muon else _TOLERANCE
        for param, before, expected in zip(self._params, self._before, self._expected, strict=True):
            rounding = 2 * torch.finfo(param.dtype).eps * _norm(expected)
            if param.itemsize == 2:
                tolerance = _16_BIT_TOLERANCE
            allowed = tolerance * _norm(expected - before) + rounding
            if _norm(param.detach() - expected) > allowed:
                return False
        return True

    def _step_copies(self, options: dict[str, Any]) -> list[Tensor]:
        """Take torch's step on new copies, with `options` added to each group, and return them."""
        original = self._optimizer
        copies = {param: param.detach().clone() for param in self._params}
        state: dict[Tensor, Any] = defaultdict(dict)
        for param, weight in copies.items():
            assert param.grad is not None
            weight.grad = param.grad.detach().clone()
            entry = state[weight]
            for key, value in original.state.get(param, {}).items():
                entry[key] = value.clone() if torch.is_tensor(value) else value
            if options.get("fused") and "step" in entry:
                entry["step"] = entry["step"].to(weight.device)
        groups = []
        for group in original.param_groups:
            params = [copies[param] for param in group["params"] if param in copies]
            groups.append({**group, **options, "params": params})

        attributes = {
            "defaults": copy.copy(original.defaults),
            "state": state,
            "param_groups": groups,
        }
        for name in ("grad_scale", "found_inf"):  # GradScaler sets these
            if name in vars(original):
                attributes[name] = vars(original)[name]
        clone = object.__new__(self._torch_class)
        with paused():
            clone.__setstate__(attributes)
        self._torch_step(clone)
        return list(copies.values())


def _sample(optimizer: Optimizer) -> list[Tensor]:
    """The smallest parameters that have gradients, up to `_MAX_ELEMENTS` but at least one."""
    params = [param for param in params_of(optimizer) if param.grad is not None]
    chosen: list[Tensor] = []
    elements = 0
    for param in sorted(params, key=Tensor.numel):
        elements += param.numel()
        if chosen and elements > _MAX_ELEMENTS:
            break
        chosen.append(param)
    return chosen


def _norm(tensor: Tensor) -> float:
    return float(local_shard(tensor).abs().double().norm())
