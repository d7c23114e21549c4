"""PyTorch optimizers that compile once for every model and run over flat buffers."""

from .capture import capture_step
from .optimizers import (
    AGC,
    LARS,
    SGD,
    SGDLARS,
    Adagrad,
    Adalite,
    Adam,
    AdamW,
    Bias,
    DeltaAdaGrad,
    Lamb,
    OverlapSGD,
    RescaleAdam,
    RuleOptimizer,
    Scale,
    SparseLamb,
    convert,
    get_ordered_params,
    step_in_backward,
    unitwise_norm,
)
from .profiler import profile
from .rules.step import Step

__version__ = "0.1.0"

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
    "Step",
    "capture_step",
    "convert",
    "get_ordered_params",
    "profile",
    "step_in_backward",
    "unitwise_norm",
]
