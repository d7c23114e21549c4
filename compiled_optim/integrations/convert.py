"""Turns a live torch.optim optimizer into ours."""

import inspect
from collections.abc import Callable
from typing import Any, cast

import torch
from torch.optim import Optimizer

from compiled_optim import checkpoints
from compiled_optim._torch import private
from compiled_optim.core.base import BaseOptimizer
from compiled_optim.core.built_in import plain_options
from compiled_optim.core.keywords import Extras
from compiled_optim.core.rule_optimizer import RuleOptimizer
from compiled_optim.core.validation import plain
from compiled_optim.engine.inputs import StepInputs
from compiled_optim.optimizers.adadelta import Adadelta
from compiled_optim.optimizers.adafactor import Adafactor
from compiled_optim.optimizers.adagrad import Adagrad
from compiled_optim.optimizers.adam import Adam, AdamW
from compiled_optim.optimizers.adamax import Adamax
from compiled_optim.optimizers.asgd import ASGD
from compiled_optim.optimizers.muon import Muon
from compiled_optim.optimizers.nadam import NAdam
from compiled_optim.optimizers.radam import RAdam
from compiled_optim.optimizers.rmsprop import RMSprop
from compiled_optim.optimizers.rprop import Rprop
from compiled_optim.optimizers.sgd import SGD
from compiled_optim.optimizers.sparse_adam import SparseAdam

_STAND_INS: tuple[type[RuleOptimizer], ...] = (
    *(SGD, Adam, AdamW, Adagrad, RMSprop, RAdam, NAdam, Adamax, Adadelta, ASGD, Rprop),
    *(Adafactor, SparseAdam, Muon),
)
# Ours for each class of torch.optim that has one.
EQUIVALENTS: dict[type[Optimizer], type[RuleOptimizer]] = {
    getattr(torch.optim, cls.__name__): cls for cls in _STAND_INS
}

# For an option, the key that a scheduler leaves in a group if it sets that option at every step.
_SCHEDULED = {"lr": "initial_lr", "momentum": "max_momentum", "betas": "max_momentum"}
# What is called with each optimizer first. `enable` lets go of it there, since this call prevails.
before_converting: list[Callable[[Optimizer], None]] = []


def convert(optimizer: Optimizer, **keywords: Any) -> RuleOptimizer:
    """Turn any optimizer of torch.optim but LBFGS into this package's, at any point of a run.

    The object itself changes class and is returned, so its groups, state, hooks and schedulers
    stay attached. With `fused=True` it goes on taking GradScaler's scale. A TypeError or
    ValueError leaves it as it was.

    Args:
        optimizer: An instance of one of torch.optim's classes, with or without state. A subclass
            with methods of its own is refused.
        **keywords: Those that every optimizer takes, such as `compile`, and the class's own, such
            as `lr`. A value goes to every group. It is refused where the groups differ in it, or a
            scheduler would overwrite it. A group keeps its own value of a shared keyword.
    """
    cls = _equivalent(optimizer)
    for prepare in before_converting:
        prepare(optimizer)
    arguments: dict[str, Any] = {**_arguments(optimizer, cls), **keywords, "compile": False}
    # A stand-in on the same options does all the checking, before `optimizer` is touched.
    model = cls([torch.zeros(1, 1, device="cpu")], **arguments)
    # Only now, or kernels would be ordered for the stand-in's tensor.
    model._compile = keywords.get("compile")
    model._engine.set_compile(model._compile)
    given = {key: model.defaults[key] for key in keywords if key in model.defaults}
    changes = {key: value for key, value in given.items() if _is_for_all(optimizer, key, value)}
    groups = [{**model.defaults, **group, **changes} for group in optimizer.param_groups]
    groups = [group | plain_options(group, model.defaults) for group in groups]
    for index, group in enumerate(groups):
        model._check_contents(index, group)
    model.param_groups, model.state = groups, optimizer.state
    inputs = model._inputs({})
    model._check_sharding(inputs)
    _check_state(model, inputs, optimizer)

    private.change_class(optimizer, cls)
    ours = cast(RuleOptimizer, optimizer)
    vars(ours).update({name: vars(model)[name] for name in cls._SETTINGS})
    ours.defaults.update(model.defaults)
    for live, group in zip(ours.param_groups, groups, strict=True):
        live.update(group)
    ours._start_engine()
    return ours


def _arguments(optimizer: Optimizer, cls: type[RuleOptimizer]) -> dict[str, Any]:
    """A later torch may have options that ours lacks, which must then be off."""
    accepted = inspect.signature(cls).parameters
    theirs = inspect.signature(getattr(torch.optim, cls.__name__)).parameters
    for name in theirs.keys() - accepted.keys():
        for group in optimizer.param_groups:
            if not _is_same(value := group.get(name, theirs[name].default), theirs[name].default):
                raise ValueError(f"cannot convert {cls.__name__} with {name}={value!r}")
    return {name: value for name, value in optimizer.defaults.items() if name in accepted}


def _is_for_all(optimizer: Optimizer, key: str, value: Any) -> bool:
    """Whether a keyword replaces what the groups have. If only some have it, they keep theirs."""
    groups = optimizer.param_groups
    if not all(key in group for group in groups):
        return False
    if all(_is_same(group[key], value) for group in groups):
        return True
    if not all(_is_same(group[key], groups[0][key]) for group in groups):
        if key in Extras.__annotations__:
            return False
        cause = f"its groups have different values, {[g[key] for g in groups]}: set each group's"
    elif any(_SCHEDULED.get(key) in group for group in groups):
        cause = "its scheduler would overwrite that: convert before making the scheduler"
    elif key == "initial_accumulator_value" and optimizer.state:
        cause = "its state has started from the old value"
    else:
        return True
    raise ValueError(f"cannot give {key}={value!r} to this {type(optimizer).__name__}, as {cause}")


def _is_same(one: Any, other: Any) -> bool:
    one, other = plain(one), plain(other)
    if isinstance(one, tuple | list) and isinstance(other, tuple | list):
        return len(one) == len(other) and all(map(_is_same, one, other))
    return bool(one == other)


def _check_state(model: RuleOptimizer, inputs: StepInputs, optimizer: Optimizer) -> None:
    """Not through `state_dict`, whose hooks may return any form."""
    state = {id(p): optimizer.state[p] for p in inputs.params() if p in optimizer.state}
    groups = [{**group, "params": [*map(id, group["params"])]} for group in inputs.groups]
    try:
        saved = {"state": state, "param_groups": groups}
        checkpoints.check(model._engine, inputs, saved, (), model.defaults)
    except ValueError as error:
        raise ValueError(f"cannot convert this {type(optimizer).__name__}: {error}") from error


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
