"""The public optimizers: signatures, validation and docstrings, with no arithmetic."""

from .adagrad import Adagrad, DeltaAdaGrad
from .adam import Adam, AdamW
from .agc import AGC, unitwise_norm
from .convert import convert
from .in_backward import Adalite, OverlapSGD, step_in_backward
from .lamb import Lamb, SparseLamb
from .lars import LARS, SGDLARS
from .rescale_adam import Bias, RescaleAdam, Scale, get_ordered_params
from .rule_optimizer import RuleOptimizer
from .sgd import SGD

__all__ = [
    "AGC",
    "LARS",
    "SGD",
    "SGDLARS",
    "Adagrad",
    "Adalite",
    "Adam",
    "AdamW",
    "Bias",
    "DeltaAdaGrad",
    "Lamb",
    "OverlapSGD",
    "RescaleAdam",
    "RuleOptimizer",
    "Scale",
    "SparseLamb",
    "convert",
    "get_ordered_params",
    "step_in_backward",
    "unitwise_norm",
]
