"""Checks a state dict against an optimizer, then loads it without moving any buffer."""

import copy
from collections.abc import Collection, Mapping
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ..compiler.operands import Role
from ..storage import memory
from ..storage.hypers import Group
from ..storage.sharding import is_distributed
from ..storage.slot import parameter_name
from ..storage.state import check_entry
from .engine import Engine
from .job import Job
from .planner import program_for

FORMAT_VERSION = 1
VERSION_KEY = "format_version"
# State that only some precisions keep, and so may be left over in a checkpoint.
_PRECISION_KEYS = ("master_weight", "rounding_step")


def load(
    engine: Engine, job: Job, checkpoint: Mapping[str, Any], optional: Collection[str]
) -> None:
    """`optional` names the options and state that a checkpoint from elsewhere may lack."""
    options = _read_groups(engine, job, checkpoint)
    merged = [{**group, **saved} for group, saved in zip(job.groups, options, strict=True)]
    entries = read_entries(engine, job._replace(groups=merged), checkpoint, optional)

    with torch.inference_mode(False), torch.no_grad():
        filled: dict[Tensor, float] = {}
        for group, saved in zip(job.groups, options, strict=True):
            group.update({k: _keep_form(group.get(k), value, filled) for k, value in saved.items()})
        for name, number in engine.carried.items():
            number.fill_(options[0].get(name, 0))
        job.state.clear()
        job.state.update(entries)
        del entries

        plan = engine.plan
        if plan is not None and engine.fits(job._replace(transforms=plan.transforms)):
            plan.take_edits(job.state, in_place=True)
            if not any(map(_has_overshot, job.groups)):
                engine.push(job)
            if not plan.covers([bool(job.state.get(param)) for param in plan.params]):
                engine.plan = None
        else:
            plan = engine.plan = None
        for param, entry in job.state.items():
            for key, value in entry.items():
                if not (plan and plan.homes.is_home(value)):
                    entry[key] = _own_copy(value, param)


def read_entries(
    engine: Engine, job: Job, checkpoint: Mapping[str, Any], optional: Collection[str]
) -> dict[Tensor, dict[str, Any]]:
    """The checkpoint's state by parameter, once every key and shape has been checked."""
    remaining, entries = dict(checkpoint["state"]), {}
    for index, (group, saved) in enumerate(
        zip(job.groups, checkpoint["param_groups"], strict=True)
    ):
        all_on = {key: True if value is False else value for key, value in group.items()}
        for place, (param, number) in enumerate(zip(group["params"], saved["params"], strict=True)):
            name = parameter_name(group, index, place)
            program = program_for(engine.recipe, job, group, param)
            fullest = program_for(engine.recipe, job, all_on, param, nonzero=True)
            for _, (key, _), _ in fullest.refs(Role.HYPER) if place == 0 else ():
                if key not in saved and key not in optional:
                    raise ValueError(
                        f"group {index} of the checkpoint has no {key!r}: "
                        f"it was not saved by {engine.recipe.name}"
                    )
            entry = {k: v for k, v in remaining.pop(number, {}).items() if v is not None}
            if not entry:
                continue
            # An option that has since been switched off leaves its state behind.
            specs = {**fullest.states, **program.states}
            for key in sorted(entry.keys() - specs.keys() - {*_PRECISION_KEYS}, key=str):
                raise ValueError(
                    f"the checkpoint has the state {key!r} for {name}, "
                    f"which {engine.recipe.name} does not keep"
                )
            for key, spec in specs.items():
                if key in entry:
                    check_entry(entry[key], spec, param, f"the checkpoint's {key!r} for {name}")
                elif key in program.states and not spec.optional and key not in optional:
                    raise ValueError(f"the checkpoint has no {key!r} for {name}")
            entries[param] = entry
    if remaining:
        raise ValueError(f"the checkpoint has state for {[*remaining]}, which no group lists")
    return entries


def _read_groups(engine: Engine, job: Job, checkpoint: Mapping[str, Any]) -> list[Group]:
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
    if len(saved_groups) != len(job.groups):
        raise ValueError(
            f"the checkpoint has {len(saved_groups)} parameter groups, "
            f"and the optimizer {len(job.groups)}"
        )
    options = []
    for index, (group, saved) in enumerate(zip(job.groups, saved_groups, strict=True)):
        if "params" not in saved:
            raise ValueError(f"group {index} of the checkpoint has no 'params'")
        if len(saved["params"]) != len(group["params"]):
            raise ValueError(
                f"group {index} has {len(saved['params'])} parameters in the checkpoint, "
                f"and {len(group['params'])} in the optimizer"
            )
        options.append(copy.deepcopy({k: v for k, v in saved.items() if k != "params"}))
        merged = {**group, **options[-1]}
        engine.recipe.check_group({**merged, "lr": 0.0} if _has_overshot(merged) else merged)
    for name in engine.carried:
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


def _own_copy(value: Any, param: Tensor) -> Tensor:
    """A copy on the parameter's device, so that the checkpoint's tensors are never written."""
    if not isinstance(value, Tensor):
        return torch.tensor(value, dtype=torch.float64, device=param.device)
    if is_distributed(value) or is_distributed(param) or value.shape != param.shape:
        return value.to(param.device, copy=True)
    return memory.zeros_like(param, value.dtype).copy_(value.to_dense())
