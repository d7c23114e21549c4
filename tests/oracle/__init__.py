"""Every optimizer as a plain float64 loop over tensors, sharing no code with the package.

The classes have the package's names and arguments, except that the in-backward ones take
parameters in place of a module and are stepped like any other.
"""

from .adalite import Adalite, OverlapSGD
from .adaptive import ASGD, Adadelta, Adamax, NAdam, RAdam, RMSprop, Rprop
from .classic import SGD, Adagrad, Adam, AdamW
from .delta_adagrad import DeltaAdaGrad
from .lamb import Lamb, SparseLamb
from .lion import Lion
from .rescale_adam import RescaleAdam
from .wrappers import AGC, LARS, SGDLARS, unitwise_norm

__all__ = [
    "AGC",
    "ASGD",
    "LARS",
    "SGD",
    "SGDLARS",
    "Adadelta",
    "Adagrad",
    "Adalite",
    "Adam",
    "AdamW",
    "Adamax",
    "DeltaAdaGrad",
    "Lamb",
    "Lion",
    "NAdam",
    "OverlapSGD",
    "RAdam",
    "RMSprop",
    "RescaleAdam",
    "Rprop",
    "SparseLamb",
    "unitwise_norm",
]
