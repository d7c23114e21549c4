"""Puts a checked state dict into an optimizer, without moving any buffer."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from compiled_optim.compiler.states import StateSpec
from compiled_optim.devices import widest_dtype
from compiled_optim.engine.arrangement import program_for
from compiled_optim.engine.engine import Engine
from compiled_optim.engine.groups import Group
from compiled_optim.engine.inputs import StepInputs
from compiled_optim.engine.storage import memory
from compiled_optim.engine.storage.coded import conform
from compiled_optim.engine.storage.sharding import is_distributed
from compiled_optim.engine.storage.slot import can_be_trained
from compiled_optim.engine.storage.state import State

from . import notes
from .checking import Checked, has_overshot


def load(engine: Engine, inputs: StepInputs, checked: Checked) -> None:
    with torch.inference_mode(False), torch.no_grad():
        _load_groups(engine, inputs.groups, checked.options)
        notes.restore_histories(inputs, checked.saved_state)
        _replace_entries(inputs.state, checked.entries)
        # The entries are still the checkpoint's tensors. The plan copies those that it has memory
        # for, and the others get copies of their own.
        can_step = not any(map(has_overshot, inputs.groups))
        adopted = engine.adopt_loaded(inputs, send_numbers=can_step)
        for group in inputs.groups:
            for param in filter(inputs.state.get, group["params"]):
                _copy_entry(engine, inputs, group, param, adopted)


def _load_groups(engine: Engine, groups: Sequence[Group], options: Sequence[Group]) -> None:
    filled: dict[Tensor, float] = {}
    for group, saved in zip(groups, options, strict=True):
        # The rule's own numbers are replaced, not written: a log may hold them.
        live = {key: value for key, value in group.items() if key not in engine.group_keys.specs}
        group.update({key: _keep_form(live.get(key), saved[key], filled) for key in saved})
    for name in engine.outputs.by_name:
        engine.outputs.set(name, options[0].get(name, 0) if options else 0)


def _replace_entries(state: State, entries: dict[Any, Any]) -> None:
    # In this order, an interrupt loses no entry that the checkpoint has.
    state.update(entries)
    for key in state.keys() - entries.keys():
        del state[key]
    entries.clear()


def _copy_entry(
    engine: Engine, inputs: StepInputs, group: Group, param: Tensor, adopted: set[int]
) -> None:
    entry = inputs.state[param]
    specs: Mapping[str, StateSpec] = {}
    if can_be_trained(param):
        program = program_for(engine.algorithm, inputs, group, param, nonzero=True)
        conform(entry, program, param)
        specs = program.states
    for key, value in entry.items():
        if id(value) not in adopted:
            entry[key] = _own_copy(value, specs.get(key), param)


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
            return value
        return torch.tensor(value, dtype=widest_dtype(param.device), device=param.device)
    dtype = spec.dtype if spec and spec.per == "element" and not value.is_complex() else value.dtype
    if not spec or is_distributed(value) or is_distributed(param) or value.shape != param.shape:
        return value.to(param.device, dtype, copy=True)
    return memory.zeros_like(param, dtype).copy_(value)
