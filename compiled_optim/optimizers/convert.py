"""Turns a live torch.optim optimizer into ours."""

import inspect
from typing import Unpack, cast

import torch
from torch.optim import Optimizer

from .._torch import private
from ..runtime import checkpoint
from .adagrad import Adagrad
from .adam import Adam, AdamW
from .base import BaseOptimizer
from .rule_optimizer import Extras, RuleOptimizer
from .sgd import SGD

_EQUIVALENTS: dict[type, type[SGD | Adam | Adagrad]] = {
    torch.optim.SGD: SGD,
    torch.optim.Adam: Adam,
    torch.optim.AdamW: AdamW,
    torch.optim.Adagrad: Adagrad,
}


def convert(optimizer: Optimizer, **extras: Unpack[Extras]) -> RuleOptimizer:
    """Turn torch's SGD, Adam, AdamW or Adagrad into this package's, at any point of a run.

    The object itself changes class and is returned, so its groups, state, hooks and schedulers
    stay attached. `extras` are the keywords of `RuleOptimizer`, such as `compile`.
    """
    cls = _equivalent(optimizer)
    accepted = inspect.signature(cls).parameters
    arguments = {name: value for name, value in optimizer.defaults.items() if name in accepted}
    # A stand-in on the same options does all the checking, before `optimizer` is touched.
    model = cls([torch.zeros(1, device="cpu")], **{**arguments, **extras})
    added = {name: model.defaults[name] for name in ("precision", "seed")}
    groups = [{**model.defaults, **group} for group in optimizer.param_groups]
    for index, group in enumerate(groups):
        model._check_contents(index, group)
    job = model._job({})._replace(groups=groups)
    checkpoint.read_entries(model._engine, job, Optimizer.state_dict(optimizer), added)

    private.change_class(optimizer, cls)
    ours = cast(RuleOptimizer, optimizer)
    vars(ours).update({name: vars(model)[name] for name in cls._SETTINGS})
    ours.defaults.update(added)
    for live, group in zip(ours.param_groups, groups, strict=True):
        live.update(group)
    ours._start_engine()
    return ours


def _equivalent(optimizer: Optimizer) -> type[SGD | Adam | Adagrad]:
    kind = type(optimizer)
    name, cause = f"{kind.__module__}.{kind.__qualname__}", ""
    base = next((base for base in kind.__mro__ if base in _EQUIVALENTS), None)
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
            return _EQUIVALENTS[base]
        cause = f", whose own {', '.join(own)} would be lost"
    supported = ", ".join(f"torch.optim.{cls.__name__}" for cls in _EQUIVALENTS)
    raise TypeError(f"cannot convert {name}{cause}; the supported classes are {supported}")
