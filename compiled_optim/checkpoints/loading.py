"""Checks a state dict against an optimizer, then loads it without moving any buffer."""

import copy
from collections.abc import Collection, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ..compiler.operands import Role
from ..compiler.precision import ROUNDING_STEP
from ..compiler.program import Program
from ..compiler.states import StateSpec
from ..devices import widest_dtype
from ..runtime.arrangement import program_for
from ..runtime.engine import Engine, refuse_tracing
from ..runtime.inputs import StepInputs
from ..storage import memory
from ..storage.coded import conform, specs_as_found
from ..storage.hypers import Group
from ..storage.sharding import is_distributed
from ..storage.slot import can_be_trained, parameter_name
from ..storage.state import check_entry
from . import rounding

FORMAT_VERSION = 1
VERSION_KEY = "format_version"


def saved_group(engine: Engine, group: Group) -> Group:
    """A group as `torch.load` takes it with `weights_only`: plain numbers, and no rule."""
    saved = {key: value for key, value in group.items() if not (key == "rule" and callable(value))}
    for name, is_count in engine.numbers.items():
        if isinstance(saved.get(name), Tensor):
            saved[name] = (int if is_count else float)(saved[name])
    return saved


def load(
    engine: Engine, inputs: StepInputs, checkpoint: Mapping[str, Any], optional: Collection[str]
) -> None:
    """`optional` names the options and state that a checkpoint from elsewhere may lack."""
    refuse_tracing()
    options = _read_groups(engine, inputs, checkpoint)
    merged = inputs._replace(
        groups=[g | saved for g, saved in zip(inputs.groups, options, strict=True)]
    )
    entries = read_entries(engine, merged, checkpoint, optional)
    for index, (group, saved) in enumerate(zip(merged.groups, options, strict=True)):
        for name, spec in (
            _fullest(engine, inputs, group).numbers.items() if _has_rule(group) else ()
        ):
            if not isinstance(saved.get(name, 0), Real | Tensor):
                raise ValueError(f"the checkpoint's {name!r} is not a number: {saved[name]!r}")
            if (own := options[index if spec.per == "group" else 0]).get(name) is None:
                own[name] = spec.initial

    with torch.inference_mode(False), torch.no_grad():
        filled: dict[Tensor, float] = {}
        for group, saved in zip(inputs.groups, options, strict=True):
            group.update({k: _keep_form(group.get(k), value, filled) for k, value in saved.items()})
        for name, number in engine.carried.items():
            if name != ROUNDING_STEP:
                number.fill_(options[0].get(name, 0) if options else 0)
        rounding.restore(engine, checkpoint["state"])
        # In this order, an interrupt loses no entry that the checkpoint has.
        inputs.state.update(entries)
        for key in inputs.state.keys() - entries.keys():
            del inputs.state[key]
        del entries

        adopted = engine.adopt_loaded(inputs, push=not any(map(_has_overshot, inputs.groups)))
        for group in inputs.groups:
            for param in filter(inputs.state.get, group["params"]):
                entry, specs = inputs.state[param], dict[str, StateSpec]()
                if can_be_trained(param):
                    program = program_for(engine.algorithm, inputs, group, param, nonzero=True)
                    conform(entry, program, param)
                    specs.update(program.states)
                for key, value in entry.items():
                    if id(value) not in adopted:
                        entry[key] = _own_copy(value, specs.get(key), param)


def read_entries(
    engine: Engine, inputs: StepInputs, checkpoint: Mapping[str, Any], optional: Collection[str]
) -> dict[Any, Any]:
    """The checkpoint's state by parameter, once every key and shape has been checked.

    What the rule does not know, such as a wrapper's own state, is carried along.
    """
    remaining, entries = dict(checkpoint["state"]), {}
    for index, (group, saved) in enumerate(
        zip(inputs.groups, checkpoint["param_groups"], strict=True)
    ):
        if _has_rule(group):
            fullest = _fullest(engine, inputs, group)
            for _, (key, _), _ in fullest.refs(Role.HYPER):
                if not (key in saved or key in optional or key in fullest.numbers):
                    raise ValueError(
                        f"group {index} of the checkpoint has no {key!r}: "
                        f"it was not saved by {engine.algorithm.name}"
                    )
        for place, (param, number) in enumerate(zip(group["params"], saved["params"], strict=True)):
            if (entry := dict(remaining.pop(number, {}))) and can_be_trained(param):
                least = program_for(engine.algorithm, inputs, group, param)
                fullest = program_for(engine.algorithm, inputs, group, param, nonzero=True)
                entry = {k: v for k, v in entry.items() if v is not None or k not in fullest.states}
                name = parameter_name(group, index, place)
                _check_saved(entry, least, fullest, param, name, optional)
            if entry:
                entries[param] = entry
    if unlisted := [k for k, v in remaining.items() if isinstance(k, int) and isinstance(v, dict)]:
        raise ValueError(f"the checkpoint has state for {unlisted}, which no group lists")
    return entries | copy.deepcopy(remaining)


def _check_saved(
    entry: dict[str, Any],
    least: Program,
    fullest: Program,
    param: Tensor,
    name: str,
    optional: Collection[str],
) -> None:
    needed = specs_as_found(entry, least)
    known = specs_as_found(entry, fullest) | needed
    # A wrapper's own keys may be there before the parameter's first update.
    for key, spec in () if known.keys().isdisjoint(entry) else known.items():
        if key in entry:
            check_entry(entry[key], spec, param, f"the checkpoint's {key!r} for {name}")
        elif key in needed and not spec.optional and key not in optional:
            raise ValueError(f"the checkpoint has no {key!r} for {name}")


def _has_rule(group: Group) -> bool:
    return any(map(can_be_trained, group["params"]))


def _fullest(engine: Engine, inputs: StepInputs, group: Group) -> Program:
    param = next(filter(can_be_trained, group["params"]))
    return program_for(engine.algorithm, inputs, group, param, nonzero=True)


def _read_groups(engine: Engine, inputs: StepInputs, checkpoint: Mapping[str, Any]) -> list[Group]:
    for key in ("state", "param_groups"):
        if key not in checkpoint:
            found = ", ".join(map(repr, list(checkpoint)[:5]))
            raise ValueError(f"this is no optimizer checkpoint: it has no {key!r}, only {found}")
    saved_groups = checkpoint["param_groups"]
    for saved in saved_groups:
        if saved.get(VERSION_KEY, 0) > FORMAT_VERSION:
            raise ValueError(
                f"the checkpoint has {VERSION_KEY} {saved[VERSION_KEY]}, and this release reads "
                f"up to {FORMAT_VERSION}: upgrade compiled_optim"
            )
    if len(saved_groups) != len(inputs.groups):
        raise ValueError(
            f"the checkpoint has {len(saved_groups)} parameter groups, "
            f"and the optimizer {len(inputs.groups)}"
        )
    options = []
    for index, (group, saved) in enumerate(zip(inputs.groups, saved_groups, strict=True)):
        if "params" not in saved:
            raise ValueError(f"group {index} of the checkpoint has no 'params'")
        if len(saved["params"]) != len(group["params"]):
            raise ValueError(
                f"group {index} has {len(saved['params'])} parameters in the checkpoint, "
                f"and {len(group['params'])} in the optimizer"
            )
        # How state is stored is the loading optimizer's choice.
        own = ("params", "state_bits")
        options.append(copy.deepcopy({k: v for k, v in saved.items() if k not in own}))
        merged = {**group, **options[-1]}
        engine.algorithm.check_group({**merged, "lr": 0.0} if _has_overshot(merged) else merged)
    for name in engine.carried if options else ():
        if not isinstance(options[0].get(name, 0), Real):
            raise ValueError(f"the checkpoint's {name!r} is not a number: {options[0][name]!r}")
    return options


def _has_overshot(group: Group) -> bool:
    """A finished schedule can leave lr below 0. That loads, and only a step refuses it."""
    return isinstance(group.get("lr"), Real) and group["lr"] < 0


def _keep_form(live: Any, saved: Any, filled: dict[Tensor, float]) -> Any:
    """The saved value as the user keeps it: in the same tensor, or as a float."""
    if isinstance(live, Tensor) and isinstance(saved, Tensor | Real):
        if live.numel() != 1:
            return saved
        # Groups share the constructor's tensor, which can hold only one of their values.
        is_free = filled.setdefault(live, float(saved)) == float(saved)
        return (live if is_free else live.clone()).fill_(float(saved))
    if isinstance(live, Real) and isinstance(saved, Tensor) and saved.numel() == 1:
        return saved.item()
    if (
        isinstance(live, tuple | list)
        and isinstance(saved, tuple | list)
        and len(live) == len(saved)
    ):
        return type(live)(_keep_form(*pair, filled) for pair in zip(live, saved, strict=True))
    return saved


def _own_copy(value: Any, spec: StateSpec | None, param: Tensor) -> Any:
    """A copy on the parameter's device, so that the checkpoint's tensors are never written."""
    if type(value) is dict:
        return {key: _own_copy(item, None, param) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_own_copy(item, None, param) for item in value)
    if not isinstance(value, Tensor):
        if spec is None:
            return copy.deepcopy(value)
        return torch.tensor(value, dtype=widest_dtype(param.device), device=param.device)
    dtype = spec.dtype if spec and spec.per == "element" and not value.is_complex() else value.dtype
    if not spec or is_distributed(value) or is_distributed(param) or value.shape != param.shape:
        return value.to(param.device, dtype, copy=True)
    return memory.zeros_like(param, dtype).copy_(value.to_dense())
