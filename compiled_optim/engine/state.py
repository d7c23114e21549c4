"""Keeps `optimizer.state` and the buffers one and the same.

`optimizer.state` is the truth: its tensors are windows onto the buffers, and whatever a user puts
in their place is copied in before the next step.
"""

import weakref
from array import array
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from itertools import chain
from numbers import Real
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import memory, private
from .program import Program
from .recorder import StateSpec
from .sharding import distribute_like, is_distributed, local_part
from .slot import Slot

State = MutableMapping[Tensor, Any]


class Seen(NamedTuple):
    """All the objects in the state's entries, and where the windows among them had their memory."""

    values: list[Any]
    windows: list[Tensor]
    addresses: bytes


def check_entry(value: Any, spec: StateSpec, param: Tensor, what: str) -> None:
    if spec.per == "tensor":
        if not (value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, Real)):
            found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
            raise ValueError(f"{what} must be one number, but has {found}")
        return
    if not isinstance(value, Tensor):
        raise ValueError(f"{what} must be a tensor, not {type(value).__name__}")
    shape = param.shape if spec.per == "element" else param.shape[1:]
    if value.shape != shape:
        raise ValueError(f"{what} has shape {tuple(value.shape)}, but needs {tuple(shape)}")
    if value.is_complex() != param.is_complex():
        raise ValueError(f"{what} has dtype {value.dtype}, but the parameter has {param.dtype}")


def check_entries(slots: Iterable[Slot], state: State) -> None:
    for slot in slots:
        for key, value in state.get(slot.param, {}).items():
            if value is not None and key in slot.program.states:
                what = f"the state {key!r} of {slot.name}"
                check_entry(value, slot.program.states[key], slot.param, what)


def initial_entry(param: Tensor, program: Program) -> dict[str, Tensor]:
    """State as it is before the first update, for optimizers that show it from the start."""
    entry = {}
    for key, spec in program.states.items():
        dtype = program.dtypes[program.state_ref(key)]
        if spec.per == "tensor":
            entry[key] = torch.full((), spec.initial, dtype=dtype, device=param.device)
        elif param.is_complex():
            entry[key] = torch.full_like(param, complex(spec.initial, spec.initial))
        elif is_distributed(param):
            entry[key] = torch.full_like(param, spec.initial, dtype=dtype)
        else:
            entry[key] = memory.zeros_like(param, dtype).fill_(spec.initial)
    return entry


class StateWindows:
    def __init__(
        self, slots: Sequence[Slot], state: State, holds: Callable[[State, Seen], bool]
    ) -> None:
        """`holds` is `state_holds`, or a faster equivalent."""
        self._slots, self._holds = slots, holds
        # What each slot has put in its entry, with the address that it had then.
        self._shown: dict[Slot, dict[str, tuple[Tensor, int]]] = {slot: {} for slot in slots}
        self._adopt(state, slots, buffers_are_new=True)

    def unchanged(self, state: State) -> bool:
        return self._holds(state, self._seen)

    def take_edits(self, state: State, show_again: bool) -> None:
        """Copy replaced tensors in, and reset deleted ones, without moving any buffer.

        `show_again` brings deleted entries back at once, since a graph's replay would not.
        """
        edited = [slot for slot in self._slots if self._is_edited(slot, state.get(slot.param, {}))]
        check_entries(edited, state)
        self._seen = Seen([], [], b"")
        for slot in edited:
            self._release_replaced(slot, state.get(slot.param, {}))
        self._adopt(state, edited, buffers_are_new=False)
        if show_again:
            self.show(state, edited)

    def show(self, state: State, slots: Iterable[Slot]) -> None:
        """Give entries to tensors that get their first update, as torch's optimizers do."""
        unseen = [slot for slot in slots if not self._shown[slot] and slot.program.states]
        if unseen:
            with torch.inference_mode(False), torch.no_grad():
                for slot in unseen:
                    self._show(slot, state.setdefault(slot.param, {}))
            self._remember(state)

    def is_window(self, value: Any) -> bool:
        return id(value) in self._ids

    def _is_edited(self, slot: Slot, entry: dict[str, Any]) -> bool:
        shown = self._shown[slot]
        if not shown:
            return any(entry.get(key) is not None for key in slot.program.states)
        return not all(self._is_intact(slot, key, entry) for key in shown)

    def _is_intact(self, slot: Slot, key: str, entry: dict[str, Any]) -> bool:
        window, address = self._shown[slot][key]
        return entry.get(key) is window and private.local_shard(window).data_ptr() == address

    def _release_replaced(self, slot: Slot, entry: dict[str, Any]) -> None:
        """A window that someone still holds, as in an older state dict, keeps its values."""
        shown = self._shown[slot]
        for key in [key for key in shown if not self._is_intact(slot, key, entry)]:
            reference = weakref.ref(private.local_shard(shown.pop(key)[0]))
            if (held := reference()) is not None:
                held.data = held.clone()

    def _adopt(self, state: State, slots: Iterable[Slot], buffers_are_new: bool) -> None:
        for slot in slots:
            entry = state.get(slot.param, {})
            given = {key for key in slot.program.states if entry.get(key) is not None}
            for key, spec in slot.program.states.items():
                home = slot.homes[key]
                if key in self._shown[slot]:
                    continue
                if key in given:
                    _copy_in(home, entry[key], spec, slot.param)
                elif spec.implied_by in given:
                    # A flag that was not saved, or whose buffer the user has just supplied.
                    home.fill_(1)
                elif spec.initial or not buffers_are_new:
                    home.fill_(spec.initial)
            for key, spec in slot.program.states.items():
                if spec.implied_by and spec.implied_by not in given:
                    slot.homes[key].zero_()
            if given:
                self._show(slot, entry)
        self._remember(state)

    def _show(self, slot: Slot, entry: dict[str, Any]) -> None:
        shown, param = self._shown[slot], slot.param
        for key, spec in slot.program.states.items():
            # Unless steps can be skipped, the entry's other keys say all that such a flag does.
            if spec.implied_by and not slot.program.may_skip:
                entry.pop(key, None)
            elif key not in shown:
                window = memory.stand_alone(slot.homes[key])
                address = window.data_ptr()
                if spec.per == "element":
                    window = torch.view_as_complex(window) if param.is_complex() else window
                    window = distribute_like(window, param)
                entry[key] = window
                shown[key] = (window, address)

    def _remember(self, state: State) -> None:
        windows = [window for shown in self._shown.values() for window, _ in shown.values()]
        self._ids = set(map(id, windows))
        windows = list(map(private.local_shard, windows))
        self._seen = Seen(_values_of(state), windows, _addresses_of(windows))


def _values_of(state: State) -> list[Any]:
    entries = (entry for entry in state.values() if isinstance(entry, dict))
    return list(chain.from_iterable(map(dict.values, entries)))


def _addresses_of(tensors: list[Tensor]) -> bytes:
    return array("Q", map(Tensor.data_ptr, tensors)).tobytes()


def state_holds(state: State, seen: Seen) -> bool:
    """Whether no entry has changed, and no window has been given other memory, as by `.data =`."""
    found = _values_of(state)
    return (
        len(found) == len(seen.values)
        and all(map(is_, found, seen.values))
        and _addresses_of(seen.windows) == seen.addresses
    )


def _copy_in(home: Tensor, value: Any, spec: StateSpec, param: Tensor) -> None:
    if not isinstance(value, Tensor):
        home.fill_(value)
    elif spec.per == "element":
        source = memory.as_real(local_part(value.to_dense() if value.is_sparse else value, param))
        offset = source.data_ptr() - home.data_ptr()
        if offset or source.stride() != home.stride():
            # It may be another view of the same memory, such as the transpose.
            home.copy_(source.clone() if 0 <= offset < home.nbytes else source)
    else:
        home.copy_(private.local_shard(value).detach().reshape(home.shape))
