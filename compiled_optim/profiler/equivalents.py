"""Which of our optimizers replaces a given one, and which other forms torch has of it."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from compiled_optim import optimizers
from compiled_optim.optimizers.convert import EQUIVALENTS, _equivalent
from compiled_optim.optimizers.rule_optimizer import Extras

# Options that choose one of torch's implementations rather than a result.
IMPLEMENTATION_OPTIONS = {"foreach", "fused", "capturable"}
OURS_ALREADY = "This is already one of ours."


def _takes_params(cls: Any) -> bool:
    is_rule = isinstance(cls, type) and issubclass(cls, optimizers.RuleOptimizer)
    return is_rule and next(iter(inspect.signature(cls).parameters)) == "params"


BY_NAME: dict[str, type] = {
    name.lower(): cls
    for name in optimizers.__all__
    if _takes_params(cls := getattr(optimizers, name)) and cls is not optimizers.RuleOptimizer
}
BY_NAME["lars"] = optimizers.SGDLARS


@dataclass(frozen=True)
class Equivalent:
    ours: type
    # Set where the optimizer takes torch's own step, and `convert` accepts it.
    torch_class: type[Optimizer] | None
    # Whether the optimizer is of this very class, so that `precision` and the like carry over.
    is_same: bool = False

    @property
    def name(self) -> str:
        return f"compiled_optim.{self.ours.__name__}"

    @property
    def defaults(self) -> dict[str, Any]:
        """Of each argument that ours takes."""
        classes = [optimizers.SGD] * (self.ours is optimizers.SGDLARS) + [self.ours]
        return {k: p.default for c in classes for k, p in inspect.signature(c).parameters.items()}

    def options(self, theirs: Mapping[str, Any]) -> dict[str, Any]:
        """Those of their options that ours takes as well."""
        accepted = set(self.defaults)
        if self.is_same:
            accepted |= Extras.__annotations__.keys()
        return {k: _number(v) for k, v in theirs.items() if k in accepted - IMPLEMENTATION_OPTIONS}

    def other_forms(self, now: Mapping[str, Any], device: torch.device) -> list[dict[str, bool]]:
        """The keywords that would turn the options `now` into each other form of torch's class."""
        if self.torch_class is None:
            return []
        foreach = device.type == "cuda" if now.get("foreach") is None else now["foreach"]
        current = ("fused", True) if now.get("fused") else ("foreach", bool(foreach))
        accepted = inspect.signature(self.torch_class).parameters
        # torch refuses both at once.
        switched_off = {key: False for key in ("fused", "foreach") if now.get(key)}
        return [
            {key: value} | {k: v for k, v in switched_off.items() if k != key}
            for key, value in (("fused", True), ("foreach", True), ("foreach", False))
            if key in accepted and (key, value) != current
        ]


def find_equivalent(optimizer: Optimizer) -> Equivalent | str:
    """Our class for it, or the reason why there is none."""
    cls: type = type(optimizer)
    if is_ours(cls):
        if isinstance(optimizer, optimizers.RuleOptimizer) and cls in BY_NAME.values():
            return Equivalent(cls, None, is_same=True)
        return OURS_ALREADY
    if base := next((base for base in cls.__mro__ if base in EQUIVALENTS), None):
        try:
            return Equivalent(_equivalent(optimizer), base)
        except TypeError as error:
            return f"There is no equivalent: {str(error).partition(';')[0]}."
    if ours := BY_NAME.get(re.sub("^(fused|foreach)", "", cls.__name__.lower())):
        return Equivalent(ours, None)
    return "There is no equivalent in compiled_optim, so no gain to offer."


def is_namesake(optimizer: Optimizer) -> bool:
    """Whether only its name says that it is one of our algorithms."""
    found = find_equivalent(optimizer)
    return isinstance(found, Equivalent) and not (found.torch_class or found.is_same)


def is_ours(cls: type) -> bool:
    return any(base.__module__.startswith("compiled_optim.") for base in cls.__mro__)


def _number(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_number, value))
    return value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value


def spell(keywords: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={value!r}" for key, value in keywords.items())
