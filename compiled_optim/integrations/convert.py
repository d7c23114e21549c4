"""Turns a live torch.optim optimizer into ours."""

import inspect
from collections.abc import Callable
from typing import Any, cast

import torch
from torch.optim import Optimizer

from compiled_optim._torch import private
from compiled_optim.checkpoints import checking
from compiled_optim.core.base import BaseOptimizer
from compiled_optim.core.built_in import plain_options
from compiled_optim.core.keywords import Extras
from compiled_optim.core.rule_optimizer import RuleOptimizer
from compiled_optim.core.validation import plain
from compiled_optim.engine.inputs import StepInputs

from .equivalents import EQUIVALENTS, torch_class_of

# For each option, the key that a scheduler leaves in a group if it sets that option at every step.
_SCHEDULER_KEYS = {"lr": "initial_lr", "momentum": "max_momentum", "betas": "max_momentum"}
# Hooks that get each optimizer before it is converted. The switch adds one that releases it.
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
    for hook in before_converting:
        hook(optimizer)
    arguments: dict[str, Any] = {**_arguments(optimizer, cls), **keywords, "compile": False}
    # A prototype with the same options does all the checking, before `optimizer` is touched.
    prototype = cls([torch.zeros(1, 1, device="cpu")], **arguments)
    # If the constructor got `compile`, it would order kernels for its placeholder tensor.
    prototype._set_compile(keywords.get("compile"))
    groups = _converted_groups(optimizer, prototype.defaults, keywords)
    for index, group in enumerate(groups):
        prototype._check_contents(index, group)
    prototype.param_groups = groups
    prototype.state = optimizer.state
    inputs = prototype._inputs({})
    prototype._check_sharding(inputs)
    _check_state(prototype, inputs, optimizer)

    private.change_class(optimizer, cls)
    ours = cast(RuleOptimizer, optimizer)
    ours.defaults.update(prototype.defaults)
    for live, group in zip(ours.param_groups, groups, strict=True):
        live.update(group)
    ours._take_settings_of(prototype)
    return ours


def _converted_groups(
    optimizer: Optimizer, defaults: dict[str, Any], keywords: dict[str, Any]
) -> list[dict[str, Any]]:
    """Copies of the optimizer's groups, with our class's defaults and the caller's keywords."""
    changes = {}
    for key in keywords:
        if key in defaults and _applies_to_all_groups(optimizer, key, defaults[key]):
            changes[key] = defaults[key]
    groups = [{**defaults, **group, **changes} for group in optimizer.param_groups]
    return [group | plain_options(group, defaults) for group in groups]


def _arguments(optimizer: Optimizer, cls: type[RuleOptimizer]) -> dict[str, Any]:
    """The optimizer's defaults that `cls` takes. Any other option of torch's must be off."""
    accepted = inspect.signature(cls).parameters
    theirs = inspect.signature(getattr(torch.optim, cls.__name__)).parameters
    for name in theirs.keys() - accepted.keys():
        default = theirs[name].default
        for group in optimizer.param_groups:
            value = group.get(name, default)
            if not _is_same(value, default):
                raise ValueError(f"cannot convert {cls.__name__} with {name}={value!r}")
    return {name: value for name, value in optimizer.defaults.items() if name in accepted}


def _applies_to_all_groups(optimizer: Optimizer, key: str, value: Any) -> bool:
    """Whether a keyword replaces what the groups have. If only some have it, they keep theirs."""
    groups = optimizer.param_groups
    if not all(key in group for group in groups):
        return False
    if all(_is_same(group[key], value) for group in groups):
        return True
    if not all(_is_same(group[key], groups[0][key]) for group in groups):
        if key in Extras.__annotations__:
            return False
        values = [group[key] for group in groups]
        cause = f"its groups have different values, {values}: set each group's"
    elif any(_SCHEDULER_KEYS.get(key) in group for group in groups):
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


def _check_state(prototype: RuleOptimizer, inputs: StepInputs, optimizer: Optimizer) -> None:
    """Check the state as a checkpoint. This avoids `state_dict`, whose hooks may change it."""
    state = {id(p): optimizer.state[p] for p in inputs.params() if p in optimizer.state}
    groups = [{**group, "params": [id(p) for p in group["params"]]} for group in inputs.groups]
    try:
        saved = {"state": state, "param_groups": groups}
        checking.check(prototype._engine, inputs, saved, (), prototype.defaults)
    except ValueError as error:
        raise ValueError(f"cannot convert this {type(optimizer).__name__}: {error}") from error


def _equivalent(optimizer: Optimizer) -> type[RuleOptimizer]:
    """Our class for this optimizer. Raises a TypeError if it has none."""
    cls = type(optimizer)
    torch_class = torch_class_of(cls)
    if isinstance(optimizer, BaseOptimizer):
        cause = ", which is one of this package's already"
    elif torch_class is None:
        cause = ""
    elif methods := _own_methods(optimizer, torch_class):
        cause = f", whose own {', '.join(methods)} would be lost"
    else:
        return EQUIVALENTS[torch_class]
    name = f"{cls.__module__}.{cls.__qualname__}"
    supported = ", ".join(each.__name__ for each in EQUIVALENTS)
    raise TypeError(f"cannot convert {name}{cause}; convert takes torch.optim's {supported}")


def _own_methods(optimizer: Optimizer, torch_class: type) -> list[str]:
    """The methods that a subclass or a patch has added or replaced, apart from the constructor."""
    classes = type(optimizer).__mro__
    names = []
    for subclass in classes[: classes.index(torch_class)]:
        for name, value in vars(subclass).items():
            if name == "__init__" or not callable(value):
                continue
            # torch wraps `step` anew on each subclass, so compare the functions inside.
            inherited: Any = getattr(torch_class, name, None)
            if inspect.unwrap(value) is not inspect.unwrap(inherited):
                names.append(name)
    if private.has_foreign_step_patch(optimizer):
        names.append("step")
    return names
