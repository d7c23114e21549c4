"""Checks of hyper-parameters, each naming what is wrong."""

import math
from collections.abc import Collection, Mapping, Sequence
from numbers import Real
from typing import Any

from torch import Tensor

from ..runtime import PRECISIONS, Compile

_NON_NEGATIVE = {
    *("lr", "eps", "weight_decay", "momentum", "dampening", "lr_decay", "decay", "Lambda"),
    *("initial_accumulator_value", "clamp_value", "min_scale", "grad_clip", "beta_decay"),
}
_FRACTIONS = {"betas", "momentum_beta"}
# A schedule that subtracts its way to 0 can end this far below it.
_ROUNDING = 1e-9
_OPTIMIZER_WIDE = ("compile", "max_grad_norm", "skip_nonfinite", "fused_unscale")


def check_number(
    name: str, value: Any, *, low: float = 0, below: float | None = None, read: bool = False
) -> None:
    """A tensor's value is checked only if `read` allows it, which a step never does."""
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise ValueError(f"{name} must have one element, but has shape {tuple(value.shape)}")
        if not read:
            return
        value = value.item()
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if math.isnan(value) or float(value) < low or (below is not None and float(value) >= below):
        limits = "a number" if low == -math.inf else f"at least {low}"
        limits += "" if below is None else f" and below {below}"
        raise ValueError(f"{name} must be {limits}, not {value}")


def check_pair(betas: Any) -> tuple[Any, ...]:
    if not isinstance(betas, Sequence) or len(betas) != 2:
        raise ValueError(f"betas must be 2 numbers, not {betas!r}")
    return tuple(betas)


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_options(group: Mapping[str, Any], defaults: Mapping[str, Any], read: bool) -> None:
    """Check the entries that the optimizer knows; a group may hold anything else beside them."""
    for name, default in defaults.items():
        value = group.get(name, default)
        if name == "betas" and isinstance(default, Sequence):
            if not isinstance(value, Sequence) or len(value) != len(default):
                raise ValueError(f"betas must be {len(default)} numbers, not {value!r}")
            for index, beta in enumerate(value):
                check_number(f"betas[{index}]", beta, below=1, read=read)
        elif value is None and default is None:
            continue
        elif name == "lr" and not read and isinstance(value, float) and value > -_ROUNDING:
            check_number(name, abs(value))
        elif name in _NON_NEGATIVE or name in _FRACTIONS:
            check_number(name, value, below=1 if name in _FRACTIONS else None, read=read)
        elif isinstance(default, float):
            check_number(name, value, low=-math.inf, read=read)

    check_choice("precision", group.get("precision", "native"), PRECISIONS)
    seed = group.get("seed", 0)
    if not isinstance(seed, int) or not 0 <= seed < 2**31:
        raise ValueError(f"seed must be an integer from 0 to 2**31 - 1, not {seed!r}")
    if group.get("differentiable"):
        raise ValueError("differentiable=True is not supported: a step records no autograd graph")


def refuse_optimizer_wide(group: Mapping[str, Any], compile: Compile) -> None:
    for name in _OPTIMIZER_WIDE:
        # ZeroRedundancyOptimizer repeats the constructor's keywords in every group.
        if name in group and not (name == "compile" and group[name] is compile):
            raise ValueError(
                f"{name} holds for the whole optimizer: pass it to the constructor, and not "
                "through ZeroRedundancyOptimizer, whose ranks each see a part of the gradients"
            )
