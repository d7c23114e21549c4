"""Turns a live torch.optim optimizer into ours."""

import inspect
from typing import Unpack, cast

import torch
from torch.optim import Optimizer

from .. import checkpoints
from .._torch import private
from .adadelta import Adadelta
from .adafactor import Adafactor
from .adagrad import Adagrad
from .adam import Adam, AdamW
from .adamax import Adamax
from .asgd import ASGD
from .base import BaseOptimizer
from .built_in import plain_options
from .muon import Muon
from .nadam import NAdam
from .radam import RAdam
from .rmsprop import RMSprop
from .rprop import Rprop
from .rule_optimizer import Extras, RuleOptimizer
from .sgd import SGD
from .sparse_adam import SparseAdam

_STAND_INS: tuple[type[RuleOptimizer], ...] = (
    *(SGD, Adam, AdamW, Adagrad, RMSprop, RAdam, NAdam, Adamax, Adadelta, ASGD, Rprop),
    *(Adafactor, SparseAdam, Muon),
)
# Ours for each class of torch.optim that has one.
EQUIVALENTS: dict[type[Optimizer], type[RuleOptimizer]] = {
    getattr(torch.optim, cls.__name__): cls for cls in _STAND_INS
}


def convert(optimizer: Optimizer, **extras: Unpack[Extras]) -> RuleOptimizer:
    """Turn any optimizer of torch.optim but LBFGS into this package's, at any point of a run.

    The object itself changes class and is returned, so its groups, state, hooks and schedulers
    stay attached. `extras` are the keywords of `RuleOptimizer`, such as `compile`.
    """
    if hasattr(optimizer, "_hand_back"):  # `enable` has been here, and this call prevails
        optimizer._hand_back()
    cls = _equivalent(optimizer)
    accepted = inspect.signature(cls).parameters
    arguments = {name: value for name, value in optimizer.defaults.items() if name in accepted}
    # A stand-in on the same options does all the checking, before `optimizer` is touched.
    model = cls([torch.zeros(1, 1, device="cpu")], **{**arguments, **extras})
    added = {k: v for k, v in model.defaults.items() if k in extras or k not in optimizer.defaults}
    groups = [{**model.defaults, **group} for group in optimizer.param_groups]
    groups = [group | plain_options(group, model.defaults) for group in groups]
    for index, group in enumerate(groups):
        model._check_contents(index, group)
    inputs = model._inputs({})._replace(groups=groups)
    checkpoints.read_entries(model._engine, inputs, Optimizer.state_dict(optimizer), added)

    private.change_class(optimizer, cls)
    ours = cast(RuleOptimizer, optimizer)
    vars(ours).update({name: vars(model)[name] for name in cls._SETTINGS})
    ours.defaults.update(model.defaults)
    for live, group in zip(ours.param_groups, groups, strict=True):
        live.update(group)
    ours._start_engine()
    return ours


def _equivalent(optimizer: Optimizer) -> type[RuleOptimizer]:
    kind = type(optimizer)
    name, cause = f"{kind.__module__}.{kind.__qualname__}", ""
    base = next((base for base in kind.__mro__ if base in EQUIVALENTS), None)
    if isinstance(optimizer, BaseOptimizer):
        cause = ", which is one of this package's already"
    elif base is not None:
        # torch wraps `step` on each subclass, so only what it wraps tells them apart.
        own = [
            key
            for subclass in kind.__mro__[: kind.__mro__.index(base)]
            for key, value in vars(subclass).items()
            if key != "__init__"
            and callable(value)
            and inspect.unwrap(value) is not inspect.unwrap(getattr(base, key, _equivalent))
        ]
        own += ["step"] * private.has_foreign_step_patch(optimizer)
        if not own:
            return EQUIVALENTS[base]
        cause = f", whose own {', '.join(own)} would be lost"
    supported = ", ".join(cls.__name__ for cls in EQUIVALENTS)
    raise TypeError(f"cannot convert {name}{cause}; convert takes torch.optim's {supported}")
