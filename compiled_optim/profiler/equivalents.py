"""Which of our optimizers replaces a given one, and how to write that."""

import inspect
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from compiled_optim import optimizers
from compiled_optim.profiler.record import Record

# AdamW comes before its base class, Adam.
TORCH_CLASSES = (torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD, torch.optim.Adagrad)
OUR_NAMES = ("SGD", "Adam", "AdamW", "Adagrad", "Lamb", "SparseLamb", "DeltaAdaGrad", "RescaleAdam")
BY_NAME = {name.lower(): name for name in OUR_NAMES} | {"lars": "SGDLARS", "sgdlars": "SGDLARS"}
# Options that choose one of torch's implementations rather than a result.
IMPLEMENTATION_OPTIONS = {"foreach", "fused", "capturable"}


@dataclass(frozen=True)
class Equivalent:
    ours: type[Optimizer]
    # Set where the optimizer takes torch's own step, which ours reproduces.
    torch_class: type[Optimizer] | None

    @property
    def name(self) -> str:
        return f"compiled_optim.{self.ours.__name__}"

    def options(self, theirs: dict[str, Any]) -> dict[str, Any]:
        """Those of their options that ours takes as well."""
        accepted = set(inspect.signature(self.torch_class or self.ours).parameters)
        if self.ours is optimizers.SGDLARS:
            accepted |= set(inspect.signature(optimizers.SGD).parameters)
        return {k: v for k, v in theirs.items() if k in accepted - IMPLEMENTATION_OPTIONS}

    def replacement(self, record: Record) -> str:
        if self.torch_class is None:
            options = self.options(record.snapshot.defaults)
            return f"{self.name}(params{''.join(f', {k}={v!r}' for k, v in options.items())})"
        line = record.site.line if record.site and record.cls is self.torch_class else ""
        changed, count = re.subn(rf"[\w.]*\b{self.ours.__name__}\(", f"{self.name}(", line)
        return changed if count else "optimizer = compiled_optim.convert(optimizer)"


def find_equivalent(cls: type[Optimizer]) -> Equivalent | None:
    for base in TORCH_CLASSES:
        if issubclass(cls, base) and inspect.unwrap(cls.step) is inspect.unwrap(base.step):
            return Equivalent(getattr(optimizers, base.__name__), base)
    name = BY_NAME.get(re.sub("^(fused|foreach)", "", cls.__name__.lower()))
    return Equivalent(getattr(optimizers, name), None) if name else None
