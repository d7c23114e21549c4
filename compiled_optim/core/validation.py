"""Checks of hyper-parameters, each naming what is wrong."""

import math
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed import ProcessGroup

from compiled_optim.compiler.precision import PRECISIONS, STATE_BITS
from compiled_optim.engine.compile_mode import Compile


class Range(NamedTuple):
    """The values that a number may have. By default, any but NaN."""

    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None

    def check(self, name: str, value: Any, read: bool = False) -> None:
        """A tensor's value is checked only if `read` allows it, which a step never does."""
        if isinstance(value, Tensor):
            if value.numel() != 1:
                shape = tuple(value.shape)
                raise ValueError(f"{name} must have one element, but has shape {shape}")
            if not read:
                return
            value = value.item()
        if not isinstance(value, float | Real) and not isinstance(value := plain(value), Real):
            raise TypeError(f"{name} must be a number, not {value!r}")
        if not self._holds(float(value)):
            ends = [(key, end) for key, end in self._asdict().items() if end is not None]
            limits = " and ".join(f"{key.replace('_', ' ')} {end}" for key, end in ends)
            raise ValueError(f"{name} must be {limits or 'a number'}, not {value}")

    def _holds(self, value: float) -> bool:
        return (
            not math.isnan(value)
            and (self.at_least is None or value >= self.at_least)
            and (self.above is None or value > self.above)
            and (self.at_most is None or value <= self.at_most)
            and (self.below is None or value < self.below)
        )


ANY = Range()
NON_NEGATIVE = Range(at_least=0)
POSITIVE = Range(above=0)
FRACTION = Range(at_least=0, below=1)
ZERO_TO_ONE = Range(at_least=0, at_most=1)
# By an entry's name: the range of its number, or one for each number of its tuple.
Ranges = Mapping[str, Range | list[Range]]

_USUAL_RANGES = {
    "lr": NON_NEGATIVE,
    "eps": NON_NEGATIVE,
    "weight_decay": NON_NEGATIVE,
    "momentum": NON_NEGATIVE,
    "dampening": NON_NEGATIVE,
    "lr_decay": NON_NEGATIVE,
    "decay": NON_NEGATIVE,
    "Lambda": NON_NEGATIVE,
    "initial_accumulator_value": NON_NEGATIVE,
    "clamp_value": NON_NEGATIVE,
    "min_scale": NON_NEGATIVE,
    "grad_clip": NON_NEGATIVE,
    "beta_decay": NON_NEGATIVE,
    "betas": FRACTION,
    "momentum_beta": FRACTION,
}
# A schedule that subtracts its way to 0 can end this far below it.
_ROUNDING = 1e-9
_OPTIMIZER_WIDE = (
    "compile",
    "flatten",
    "max_grad_norm",
    "skip_nonfinite",
    "fused_unscale",
    "process_group",
)


def plain(value: Any) -> Any:
    """NumPy's values as Python's, and a tensor of several numbers as a tuple of its elements."""
    if isinstance(value, Tensor):
        return tuple(value) if value.dim() == 1 and len(value) > 1 else value
    if isinstance(value, tuple | list) and any(map(_is_numpy, value)):
        return tuple(map(plain, value))
    if not _is_numpy(value):
        return value
    items = value.tolist()
    return tuple(items) if isinstance(items, list) else items


def _is_numpy(value: Any) -> bool:
    return type(value).__module__ == "numpy" and hasattr(value, "tolist")


def check_number(
    name: str, value: Any, *, low: float = 0, below: float | None = None, read: bool = False
) -> None:
    Range(at_least=None if low == -math.inf else low, below=below).check(name, value, read)


def check_pair(value: Any, name: str = "betas") -> tuple[Any, ...]:
    if not isinstance(pair := plain(value), Sequence) or len(pair) != 2:
        raise ValueError(f"{name} must be 2 numbers, not {value!r}")
    return tuple(pair)


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_process_group(value: Any) -> None:
    if value is not None and not isinstance(value, ProcessGroup):
        raise TypeError(
            "process_group must be a process group that has this rank, such as "
            f"torch.distributed.group.WORLD, not {value!r}"
        )


def check_options(
    group: Mapping[str, Any], defaults: Mapping[str, Any], read: bool, ranges: Ranges | None = None
) -> None:
    """Check the entries that the optimizer knows; a group may hold anything else beside them.

    `ranges` replace or add to those that a name usually has.
    """
    for name, default in defaults.items():
        value = group.get(name, default)
        allowed = (ranges or {}).get(name, _USUAL_RANGES.get(name))
        if name == "betas" and isinstance(allowed, Range) and isinstance(plain(default), Sequence):
            allowed = [allowed] * len(default)
        if isinstance(allowed, list):
            value = plain(value) if _is_numpy(value) else value
            if not isinstance(value, Sequence) or len(value) != len(allowed):
                raise ValueError(f"{name} must be {len(allowed)} numbers, not {value!r}")
            for index, item in enumerate(value):
                allowed[index].check(f"{name}[{index}]", item, read)
        elif value is None and (default is None or name.endswith("_warmup")):
            continue
        elif name == "lr" and not read and isinstance(value, float) and value > -_ROUNDING:
            check_number(name, abs(value))
        elif allowed is not None or isinstance(default, float):
            (allowed or ANY).check(name, value, read)

    check_choice("precision", group.get("precision"), (None, *PRECISIONS))
    check_choice("state_bits", group.get("state_bits"), (None, *STATE_BITS))
    if group.get("ema_decay") is not None:
        ZERO_TO_ONE.check("ema_decay", group["ema_decay"], read)
    seed = plain(group.get("seed", 0))
    if not isinstance(seed, Integral) or not 0 <= int(seed) < 2**31:
        raise ValueError(f"seed must be an integer from 0 to 2**31 - 1, not {seed!r}")
    if group.get("differentiable"):
        raise ValueError("differentiable=True is not supported: a step records no autograd graph")


def refuse_optimizer_wide(group: Mapping[str, Any], compile: Compile, flatten: bool | None) -> None:
    repeated = {"compile": compile, "flatten": flatten}
    for name in _OPTIMIZER_WIDE:
        # ZeroRedundancyOptimizer repeats the constructor's keywords in every group.
        if name in group and not (name in repeated and group[name] is repeated[name]):
            raise ValueError(
                f"{name} holds for the whole optimizer: pass it to the constructor, and not "
                "through ZeroRedundancyOptimizer, whose ranks each see a part of the gradients"
            )
