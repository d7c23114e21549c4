"""Every optimizer as a plain float64 loop over tensors, sharing no code with the package.

The classes have the package's names and arguments, except that the in-backward ones take
parameters in place of a module and are stepped like any other.
"""

from tests.oracle.adafactor import Adafactor
from tests.oracle.adalite import Adalite, OverlapSGD
from tests.oracle.adan import Adan
from tests.oracle.adaptive import ASGD, Adadelta, Adamax, NAdam, RAdam, RMSprop, Rprop
from tests.oracle.ademamix import AdEMAMix
from tests.oracle.adopt import ADOPT
from tests.oracle.classic import SGD, Adagrad, Adam, AdamW
from tests.oracle.delta_adagrad import DeltaAdaGrad
from tests.oracle.kron import Kron
from tests.oracle.lamb import Lamb, SparseLamb
from tests.oracle.lion import Lion
from tests.oracle.mars import MARS
from tests.oracle.muon import Muon, NorMuon
from tests.oracle.prodigy import Prodigy
from tests.oracle.rescale_adam import RescaleAdam
from tests.oracle.schedule_free import AdamWScheduleFree
from tests.oracle.soap import SOAP
from tests.oracle.sparse_adam import SparseAdam
from tests.oracle.wrappers import AGC, LARS, SGDLARS, unitwise_norm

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
