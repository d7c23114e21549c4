"""Converts a switched optimizer's state to the keys and dtypes of torch's class, and back.

An entry is one parameter's dict of state. What torch's form cannot hold goes into an attribute of
the entry, so that a run resumes exactly. It cannot be a key, because torch.distributed.checkpoint
requires every key of the optimizer that it loads into.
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

# 8-bit state is decoded in batches of about this many elements, to limit the device's memory.
_DECODE_BATCH_ELEMENTS = 2**26
# The attribute of an entry that holds what torch's form cannot.
_EXACT_VALUES = "exact_values"
# The state that is one number for each parameter.
_SCALAR_KEYS = {"step", "mu_product", "eta", "mu"}
# The state that torch keeps in the weight's dtype. A script may keep anything else beside it.
_WEIGHT_DTYPE_KEYS = {
    "acc_delta", "ax", "col_var", "exp_avg", "exp_avg_sq", "exp_inf", "grad_avg", "max_exp_avg_sq",
    "momentum_buffer", "prev", "row_var", "square_avg", "step_size", "sum", "variance",
}  # fmt: skip
_WRITTEN_FLAGS = {f"{key}_written" for key in _WEIGHT_DTYPE_KEYS | _SCALAR_KEYS}
_ROUNDING_COUNT = "rounding_step"


def state_for_saving(delegate: Delegate, numbered: Any, has_own_form: bool) -> Any:
    """Convert the "state" of a state dict, which maps parameters' numbers to their entries.

    `has_own_form` says that options such as `state_bits` have changed how the state is kept.
    """
    return _converted(delegate, numbered, has_own_form, is_for_steps=False)


def entries_for_torch_step(delegate: Delegate, has_own_form: bool) -> dict[Tensor, Any]:
    """For each parameter that has state, an entry from which torch's own step can continue."""
    state = delegate.state
    params = [param for param, _ in _params_with_groups(delegate)]
    numbered = {number: state[param] for number, param in enumerate(params) if param in state}
    converted = _converted(delegate, numbered, has_own_form, is_for_steps=True)
    entries = {params[number]: converted[number] for number in numbered}
    # State may belong to no group, because DeepSpeed shows the optimizer one group at a time.
    for param, entry in state.items():
        if isinstance(param, Tensor) and isinstance(entry, dict) and param not in entries:
            entries[param] = _in_torch_form(
                entry, param, delegate.served.defaults, delegate.torch_class, is_for_steps=True
            )
    return entries


def needs_our_load(state: Mapping[Any, Any]) -> bool:
    """Whether torch's load, which casts all state to the weight's dtype, would lose something."""
    entries = [entry for entry in state.values() if isinstance(entry, dict)]
    return any(hasattr(entry, _EXACT_VALUES) or _has_8_bit_state(entry) for entry in entries)


def load(delegate: Delegate, saved: Mapping[str, Any]) -> None:
    """After torch's load of `saved`, load its state again as our class does."""
    delegate.sync_groups()
    state = copy.copy(saved["state"])
    counts = getattr(saved["state"], "rounding_steps", {})  # where 0.2.0 kept them
    options = delegate.defaults
    is_counted = options.get("state_bits") in (8, 16) or options.get("precision") == "master24"
    for number, entry in saved["state"].items():
        if isinstance(entry, dict):
            entry = with_exact_values(entry)
            state[number] = entry
            # The count seeds the noise of rounding. If it was lost, the count of steps will do.
            count = counts.get(number, entry.get("step"))
            if is_counted and count is not None:
                entry.setdefault(_ROUNDING_COUNT, int(count))
    groups = []
    for mirror, saved_group in zip(delegate.param_groups, saved["param_groups"], strict=True):
        group = {key: value for key, value in mirror.items() if key != "param_names"}
        for key in ("params", "format_version"):
            if key in saved_group:
                group[key] = saved_group[key]
        groups.append(group)
    delegate.load_state_dict({"state": state, "param_groups": groups})


def with_exact_values(entry: dict[str, Any]) -> dict[str, Any]:
    """A copy of the entry with its exact values, except those that the script has since edited."""
    restored = dict(entry)
    for key, exact in getattr(entry, _EXACT_VALUES, {}).items():
        rounded = entry.get(key)
        is_unedited = isinstance(rounded, Tensor) and torch.equal(exact.to(rounded), rounded)
        if key not in entry or is_unedited:
            restored[key] = exact
    return restored


def _converted(delegate: Delegate, numbered: Any, has_own_form: bool, is_for_steps: bool) -> Any:
    members = _params_with_groups(delegate)
    if has_own_form and numbered:
        # Saving must work even if the groups are such that no step can be taken.
        with suppress(KeyError, ValueError):
            delegate.sync_groups()
        saved = delegate.state_dict()
        encoded = {
            number: param
            for number, (param, _) in enumerate(members)
            if _has_8_bit_state(numbered.get(number))
        }
        _decode_8_bit_state(delegate, saved, encoded)
        numbered = saved["state"]
    torch_class = delegate.torch_class
    for number, (param, group) in enumerate(members):
        entry = numbered.get(number)
        if isinstance(entry, dict):
            numbered[number] = _in_torch_form(entry, param, group, torch_class, is_for_steps)
    return numbered


def _params_with_groups(delegate: Delegate) -> list[tuple[Tensor, dict[str, Any]]]:
    """In the order in which a state dict numbers them."""
    return [(param, group) for group in delegate.served.param_groups for param in group["params"]]


def _in_torch_form(
    entry: dict[str, Any],
    param: Tensor,
    group: dict[str, Any],
    torch_class: type,
    is_for_steps: bool,
) -> dict[str, Any]:
    """Convert one entry. If it has torch's form already, the same object is returned."""
    converted = {}
    exact = {}
    for key, value in entry.items():
        if not isinstance(value, Tensor):
            converted[key] = value
        elif key == _ROUNDING_COUNT or key in _WRITTEN_FLAGS:
            exact[key] = value
        elif key in _SCALAR_KEYS and value.ndim == 0:
            converted[key] = _torch_scalar(value, group, torch_class)
        elif key in _WEIGHT_DTYPE_KEYS:
            converted[key] = _in_weight_dtype(value, param, is_for_steps)
        else:
            converted[key] = value
        new_value = converted.get(key)
        if isinstance(new_value, Tensor) and _loses_digits(value, new_value):
            exact[key] = value
    if exact:
        with_attribute = OrderedDict(converted)  # a plain dict takes no attributes
        setattr(with_attribute, _EXACT_VALUES, exact)
        return with_attribute
    is_unchanged = all(converted[key] is entry[key] for key in entry)
    return entry if is_unchanged else converted


def _torch_scalar(value: Tensor, group: dict[str, Any], torch_class: type) -> Any:
    """A count or other scalar, in the dtype and on the device where torch's class keeps it."""
    if torch_class is torch.optim.SparseAdam:
        return int(value)
    is_double = torch.get_default_dtype() == torch.float64 and not group.get("fused")
    is_on_device = group.get("capturable") or group.get("fused") or torch_class is torch.optim.ASGD
    device = value.device if is_on_device else "cpu"
    return value.to(device, torch.float64 if is_double else torch.float32)


def _in_weight_dtype(value: Tensor, param: Tensor, is_for_steps: bool) -> Tensor:
    if is_for_steps:
        return value.to(param.device, param.dtype)
    if value.itemsize >= param.itemsize:
        return value  # a state dict may keep all digits, since torch's load casts them away
    return _moved_to_cpu(value).to(param.dtype)


def _loses_digits(value: Tensor, converted: Tensor) -> bool:
    return torch.promote_types(value.dtype, converted.dtype) != converted.dtype


def _has_8_bit_state(entry: Any) -> bool:
    if not isinstance(entry, dict):
        return False
    return any(
        key != CORRECTION and getattr(value, "dtype", None) == torch.int8
        for key, value in entry.items()
    )


def _decode_8_bit_state(
    delegate: Delegate, saved: dict[str, Any], encoded: dict[int, Tensor]
) -> None:
    """Replace the 8-bit entries of `saved`, by loading them into an optimizer with 32 bits."""
    if not encoded:
        return
    groups = [
        {**mirror, "params": list(mirror["params"]), "state_bits": 32}
        for mirror in delegate.param_groups
    ]
    for group in (*groups, *saved["param_groups"]):
        group.pop("param_names", None)
    wide = delegate.our_class(groups, compile=False, flatten=False)
    for batch in _batches(encoded):
        state = {number: saved["state"][number] for number in batch}
        wide.load_state_dict({**saved, "state": state})
        for number in batch:
            entry = wide.state[encoded[number]]
            saved["state"][number] = {
                key: value if key in _SCALAR_KEYS else _moved_to_cpu(value)
                for key, value in entry.items()
            }
        wide.state.clear()


def _batches(params: dict[int, Tensor]) -> Iterator[list[int]]:
    batch: list[int] = []
    elements = 0
    for number, param in params.items():
        batch.append(number)
        elements += param.numel()
        if elements >= _DECODE_BATCH_ELEMENTS:
            yield batch
            batch = []
            elements = 0
    if batch:
        yield batch


def _moved_to_cpu(value: Any) -> Any:
    """State that was narrowed may not fit on the device when wide. A DTensor stays on its mesh."""
    return value.cpu() if type(value) is Tensor else value
