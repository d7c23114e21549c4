"""Gives a state dict the keys and widths of torch's own class, whatever the options."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

# About as many elements of each kind of state are at full width on the device at a time.
_BATCH = 2**26
_COUNT, _COUNTS = "rounding_step", "rounding_steps"


def make_portable(
    saved: dict[str, Any], cls: Callable[..., Optimizer], groups: Sequence[dict[str, Any]]
) -> None:
    """Edit the state dict `saved` of an optimizer of class `cls` with `groups`."""
    for group in saved["param_groups"]:
        # Without 8-bit state, the format is the one that no version stands for.
        for name in ("state_bits", "precision", "seed", "format_version"):
            group.pop(name, None)
    if saved["state"] and any(group.get("state_bits") == 8 for group in groups):
        _widen(saved, cls, groups)
    _hide_counts(saved)


def with_counts(saved: dict[str, Any]) -> dict[str, Any]:
    """Undo `_hide_counts`. Where they were lost, the rule's own count keeps the noise moving."""
    state, counts = copy.copy(saved["state"]), getattr(saved["state"], _COUNTS, {})
    for number, entry in saved["state"].items():
        if isinstance(entry, dict):
            count = counts.get(number, entry.get("step"))
            state[number] = entry if count is None else {_COUNT: int(count), **entry}
    return {**saved, "state": state}


def _hide_counts(saved: dict[str, Any]) -> None:
    """As an attribute, since torch.distributed.checkpoint demands every key of what it loads."""
    entries = {n: e for n, e in saved["state"].items() if isinstance(e, dict) and _COUNT in e}
    if entries:
        state = saved["state"]
        saved["state"] = state = state if isinstance(state, OrderedDict) else OrderedDict(state)
        setattr(state, _COUNTS, {number: int(entry[_COUNT]) for number, entry in entries.items()})
        for number, entry in entries.items():
            state[number] = {key: value for key, value in entry.items() if key != _COUNT}


def _widen(
    saved: dict[str, Any], cls: Callable[..., Optimizer], groups: Sequence[dict[str, Any]]
) -> None:
    # A load gives state the width of the optimizer that loads it.
    wide = cls([{**group, "state_bits": 32} for group in groups], compile=False, flatten=False)
    params = {
        number: param
        for listed, group in zip(saved["param_groups"], groups, strict=True)
        for number, param in zip(listed["params"], group["params"], strict=True)
        if saved["state"].get(number)
    }
    for batch in _batches(params):
        wide.load_state_dict({**saved, "state": {n: saved["state"][n] for n in batch}})
        for number in batch:
            entry = wide.state[params[number]]
            saved["state"][number] = {key: _off_the_device(value) for key, value in entry.items()}
        wide.state.clear()


def _batches(params: dict[int, Tensor]) -> Iterator[list[int]]:
    batch, elements = [], 0
    for place, (number, param) in enumerate(params.items(), 1):
        batch.append(number)
        elements += param.numel()
        if elements >= _BATCH or place == len(params):
            yield batch
            batch, elements = [], 0


def _off_the_device(value: Any) -> Any:
    """Whoever narrows the state has no room for all of it there. A DTensor keeps its mesh."""
    return value.cpu() if type(value) is Tensor else value
