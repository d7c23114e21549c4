"""Writes 8-bit state at full width, so that torch's own class can load it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

# About as many elements of each kind of state are at full width on the device at a time.
_BATCH = 2**26


def make_portable(
    saved: dict[str, Any], cls: Callable[..., Optimizer], groups: Sequence[dict[str, Any]]
) -> None:
    """Edit the state dict `saved` of an optimizer of class `cls` with `groups`."""
    widths = [group.pop("state_bits", None) for group in saved["param_groups"]]
    if 8 not in widths or not saved["state"]:
        return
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
