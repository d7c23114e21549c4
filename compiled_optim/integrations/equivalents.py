"""Which of our optimizers stands for which class of torch.optim."""

from typing import Any

import torch
from torch.optim import Optimizer

from compiled_optim import optimizers
from compiled_optim.core.rule_optimizer import RuleOptimizer

EQUIVALENTS: dict[type[Optimizer], type[RuleOptimizer]] = {
    torch.optim.SGD: optimizers.SGD,
    torch.optim.Adam: optimizers.Adam,
    torch.optim.AdamW: optimizers.AdamW,
    torch.optim.Adagrad: optimizers.Adagrad,
    torch.optim.RMSprop: optimizers.RMSprop,
    torch.optim.RAdam: optimizers.RAdam,
    torch.optim.NAdam: optimizers.NAdam,
    torch.optim.Adamax: optimizers.Adamax,
    torch.optim.Adadelta: optimizers.Adadelta,
    torch.optim.ASGD: optimizers.ASGD,
    torch.optim.Rprop: optimizers.Rprop,
    torch.optim.Adafactor: optimizers.Adafactor,
    torch.optim.SparseAdam: optimizers.SparseAdam,
    torch.optim.Muon: optimizers.Muon,
}


def torch_class_of(cls: type) -> Any:
    """The class in `EQUIVALENTS` that `cls` is or derives from, or None."""
    return next((base for base in cls.__mro__ if base in EQUIVALENTS), None)
