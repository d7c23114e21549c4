"""Gives state the keys and widths of torch's own class, whatever the options, and takes it back.

What that form cannot hold goes into an attribute of the entry, so that a run resumes exactly. It
cannot be a key, since torch.distributed.checkpoint demands every key of what it loads.
"""

import copy
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from compiled_optim.compiler.precision import CORRECTION

from .delegate import Delegate

# About as many elements of each kind of state are at full width on the device at a time.
_BATCH = 2**26
_EXACT = "exact_values"
# The state that is one number for a tensor.
_NUMBERS = {"step", "mu_product", "eta", "mu"}
# The state that torch keeps in the weight's dtype. A script may keep anything else beside it.
_LIKE_THE_WEIGHT = {
    "acc_delta", "ax", "col_var", "exp_avg", "exp_avg_sq", "exp_inf", "grad_avg", "max_exp_avg_sq",
    "momentum_buffer", "prev", "row_var", "square_avg", "step_size", "sum", "variance",
}  # fmt: skip
_WRITTEN_FLAGS = {f"{key}_written" for key in _LIKE_THE_WEIGHT | _NUMBERS}
_COUNT = "rounding_step"


def saved_state(delegate: Delegate, numbered: Any, is_own: bool) -> Any:
    """The "state" of a state dict, from torch's. `is_own` says that options have shaped it."""
    return _converted(delegate, numbered, is_own, is_for_steps=False)


def steppable_entries(delegate: Delegate, is_own: bool) -> dict[Tensor, Any]:
    """By parameter, entries with which torch's own step can go on."""
    params, state = dict(_numbered(delegate)), delegate.state
    numbered = {number: state[param] for number, (param, _) in params.items() if param in state}
    converted = _converted(delegate, numbered, is_own, is_for_steps=True)
    entries = {params[number][0]: converted[number] for number in numbered}
    # DeepSpeed shows the optimizer only one of its groups at a time.
    for param, entry in state.items():
        if isinstance(param, Tensor) and isinstance(entry, dict) and param not in entries:
            options = delegate.script.defaults
            entries[param] = _in_torchs_form(entry, param, options, delegate.torchs, True)
    return entries


def needs_our_load(state: Mapping[Any, Any]) -> bool:
    """Whether torch's load, which casts all state to the weight's dtype, would lose something."""
    entries = [entry for entry in state.values() if isinstance(entry, dict)]
    return any(hasattr(entry, _EXACT) or _has_codes(entry) for entry in entries)


def load(delegate: Delegate, saved: Mapping[str, Any]) -> None:
    """Load the state of `saved` again, as our class does. torch's load has taken the groups."""
    delegate.follow()
    state = copy.copy(saved["state"])
    counts = getattr(saved["state"], "rounding_steps", {})  # where 0.2.0 kept them
    options = delegate.defaults
    is_counted = options.get("state_bits") in (8, 16) or options.get("precision") == "master24"
    for number, entry in saved["state"].items():
        if isinstance(entry, dict):
            state[number] = entry = restored(entry)
            # Where the count was lost, the rule's own keeps the noise moving.
            count = counts.get(number, entry.get("step"))
            if is_counted and count is not None:
                entry.setdefault(_COUNT, int(count))
    groups = [
        {key: value for key, value in mirror.items() if key != "param_names"}
        | {key: group[key] for key in ("params", "format_version") if key in group}
        for mirror, group in zip(delegate.param_groups, saved["param_groups"], strict=True)
    ]
    delegate.load_state_dict({"state": state, "param_groups": groups})


def restored(entry: dict[str, Any]) -> dict[str, Any]:
    """The entry with its exact values, except where the script has changed what they stand for."""
    found = dict(entry)
    for key, exact in getattr(entry, _EXACT, {}).items():
        shown = entry.get(key)
        if key not in entry or (isinstance(shown, Tensor) and torch.equal(exact.to(shown), shown)):
            found[key] = exact
    return found


def _converted(delegate: Delegate, numbered: Any, is_own: bool, is_for_steps: bool) -> Any:
    params = dict(_numbered(delegate))
    if is_own and numbered:
        with suppress(KeyError, ValueError):  # groups on which no step can be taken still save
            delegate.follow()
        saved = delegate.state_dict()
        _decode(delegate, saved, {n: params[n][0] for n in params if _has_codes(numbered.get(n))})
        numbered = saved["state"]
    for number, (param, group) in params.items():
        if isinstance(entry := numbered.get(number), dict):
            numbered[number] = _in_torchs_form(entry, param, group, delegate.torchs, is_for_steps)
    return numbered


def _numbered(delegate: Delegate) -> Iterator[tuple[int, tuple[Tensor, dict[str, Any]]]]:
    groups = delegate.script.param_groups
    return enumerate((param, group) for group in groups for param in group["params"])


def _in_torchs_form(
    entry: dict[str, Any], param: Tensor, group: dict[str, Any], torchs: type, is_for_steps: bool
) -> dict[str, Any]:
    """The entry itself, if it has that form already."""
    shown, exact = {}, {}
    for key, value in entry.items():
        if not isinstance(value, Tensor):
            shown[key] = value
        elif key == _COUNT or key in _WRITTEN_FLAGS:
            exact[key] = value
        elif key in _NUMBERS and value.ndim == 0:
            shown[key] = _number(value, group, torchs)
        elif key in _LIKE_THE_WEIGHT:
            # A load casts it down by itself, so a state dict may keep all its digits.
            is_kept = not is_for_steps and value.itemsize >= param.itemsize
            shown[key] = value if is_kept else _like_weight(value, param, is_for_steps)
        else:
            shown[key] = value
        if isinstance(new := shown.get(key), Tensor) and _loses_digits(value, new):
            exact[key] = value
    if not exact:
        return entry if all(shown[key] is entry[key] for key in entry) else shown
    marked = OrderedDict(shown)
    setattr(marked, _EXACT, exact)
    return marked


def _number(value: Tensor, group: dict[str, Any], torchs: type) -> Any:
    if torchs is torch.optim.SparseAdam:
        return int(value)
    is_double = torch.get_default_dtype() == torch.float64 and not group.get("fused")
    stays = group.get("capturable") or group.get("fused") or torchs is torch.optim.ASGD
    device = value.device if stays else "cpu"
    return value.to(device, torch.float64 if is_double else torch.float32)


def _like_weight(value: Tensor, param: Tensor, is_for_steps: bool) -> Tensor:
    if is_for_steps:
        return value.to(param.device, param.dtype)
    return _off_the_device(value).to(param.dtype)


def _loses_digits(value: Tensor, shown: Tensor) -> bool:
    return torch.promote_types(value.dtype, shown.dtype) != shown.dtype


def _has_codes(entry: Any) -> bool:
    values = entry.items() if isinstance(entry, dict) else ()
    return any(key != CORRECTION and getattr(v, "dtype", None) == torch.int8 for key, v in values)


def _decode(delegate: Delegate, saved: dict[str, Any], coded: dict[int, Tensor]) -> None:
    """Replace the 8-bit entries of `saved`. A load gives state the width of whoever loads it."""
    if not coded:
        return
    groups = [
        {**mirror, "params": [*mirror["params"]], "state_bits": 32}
        for mirror in delegate.param_groups
    ]
    for group in (*groups, *saved["param_groups"]):
        group.pop("param_names", None)
    wide = delegate.ours(groups, compile=False, flatten=False)
    for batch in _batches(coded):
        wide.load_state_dict({**saved, "state": {n: saved["state"][n] for n in batch}})
        for number in batch:
            entry = wide.state[coded[number]]
            saved["state"][number] = {
                key: value if key in _NUMBERS else _off_the_device(value)
                for key, value in entry.items()
            }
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
