"""Every optimizer as a plain float64 loop over tensors, sharing no code with the package.

The classes have the package's names and arguments, except that the in-backward ones take
parameters in place of a module and are stepped like any other.
"""

from .adafactor import Adafactor
from .adalite import Adalite, OverlapSGD
from .adan import Adan
from .adaptive import ASGD, Adadelta, Adamax, NAdam, RAdam, RMSprop, Rprop
from .ademamix import AdEMAMix
from .adopt import ADOPT
from .classic import SGD, Adagrad, Adam, AdamW
from .delta_adagrad import DeltaAdaGrad
from .kron import Kron
from .lamb import Lamb, SparseLamb
from .lion import Lion
from .mars import MARS
from .muon import Muon, NorMuon
from .prodigy import Prodigy
from .rescale_adam import RescaleAdam
from .schedule_free import AdamWScheduleFree
from .soap import SOAP
from .sparse_adam import SparseAdam
from .wrappers import AGC, LARS, SGDLARS, unitwise_norm

__all__ = [
    "ADOPT",
    "AGC",
    "ASGD",
    "LARS",
    "MARS",
    "SGD",
    "SGDLARS",
    "SOAP",
    "AdEMAMix",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adalite",
    "Adam",
    "AdamW",
    "AdamWScheduleFree",
    "Adamax",
    "Adan",
    "DeltaAdaGrad",
    "Kron",
    "Lamb",
    "Lion",
    "Muon",
    "NAdam",
    "NorMuon",
    "OverlapSGD",
    "Prodigy",
    "RAdam",
    "RMSprop",
    "RescaleAdam",
    "Rprop",
    "SparseAdam",
    "SparseLamb",
    "unitwise_norm",
]
