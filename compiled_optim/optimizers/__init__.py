"""The public optimizers: signatures, validation and docstrings, with no arithmetic."""

from compiled_optim.checkpoints.old_pickles import register_moved_modules

from .adadelta import Adadelta
from .adafactor import Adafactor
from .adagrad import Adagrad, DeltaAdaGrad
from .adam import Adam, AdamW
from .adamax import Adamax
from .adan import Adan
from .ademamix import AdEMAMix
from .adopt import ADOPT
from .agc import AGC, unitwise_norm
from .asgd import ASGD
from .in_backward import Adalite, OverlapSGD
from .kron import Kron
from .lamb import Lamb, SparseLamb
from .lars import LARS, SGDLARS
from .lion import Lion
from .mars import MARS
from .muon import Muon, NorMuon
from .nadam import NAdam
from .prodigy import Prodigy
from .radam import RAdam
from .rescale_adam import Bias, RescaleAdam, Scale, get_ordered_params
from .rmsprop import RMSprop
from .rprop import Rprop
from .schedule_free import AdamWScheduleFree
from .sgd import SGD
from .soap import SOAP
from .sparse_adam import SparseAdam

register_moved_modules()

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
    "Bias",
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
    "Scale",
    "SparseAdam",
    "SparseLamb",
    "get_ordered_params",
    "unitwise_norm",
]
