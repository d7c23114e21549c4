"""Gives state its memory, and follows what a user does to `optimizer.state`.

`optimizer.state` is the truth. New state is cut from flat buffers. A tensor that a user puts in
its place is updated where it lies, if a kernel can read it, and else replaced by a copy.
"""

import weakref
from collections.abc import Iterable, MutableMapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch import private
from ..compiler.operands import Ref
from ..compiler.program import Program
from ..compiler.recorder import StateSpec
from . import memory
from .sharding import distribute_like, is_distributed, local_part
from .slot import Slot
from .watch import Watch, form_of

State = MutableMapping[Tensor, Any]


class _Shown(NamedTuple):
    """A tensor in a state entry, and the memory and form that it had when it was put there."""

    tensor: Tensor
    address: int
    form: Any

    def is_intact(self, value: Any) -> bool:
        local = private.local_shard(self.tensor)
        return value is self.tensor and (local.data_ptr(), form_of(local)) == self[1:]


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


class StateHomes:
    """Each of the `cohorts` lists slots that share a program and a device."""

    def __init__(self, cohorts: Sequence[Sequence[Slot]], state: State) -> None:
        self._cohorts = cohorts
        self._shown: dict[Slot, dict[str, _Shown]] = {s: {} for slots in cohorts for s in slots}
        self._settle(state, cohorts, in_place=False)

    def unchanged(self, state: State) -> bool:
        return self._watch is not None and self._watch.holds(state)

    def take_edits(self, state: State, *, in_place: bool, show_again: bool) -> None:
        """Follow replaced tensors and reset deleted ones.

        `in_place` keeps every home, and copies into it. `show_again` brings deleted entries back
        at once, since a graph's replay would not.
        """
        edited = [[s for s in slots if self._is_edited(s, state)] for slots in self._cohorts]
        flat = [slot for slots in edited for slot in slots]
        check_entries(flat, state)
        self._watch: Watch | None = None
        for slot in flat:
            self._let_go(slot, state.get(slot.param, {}), keep_values=in_place)
        self._settle(state, edited, in_place)
        if show_again:
            self.show(state, flat)

    def show(self, state: State, slots: Iterable[Slot]) -> None:
        """Give entries to tensors that get their first update, as torch's optimizers do."""
        unseen = [slot for slot in slots if not self._shown[slot] and slot.program.states]
        if unseen:
            self._watch = None
            with torch.inference_mode(False), torch.no_grad():
                for slot in unseen:
                    self._show(slot, state.setdefault(slot.param, {}))
            self._remember(state)

    def is_home(self, value: Any) -> bool:
        return id(value) in self._ids

    def _is_edited(self, slot: Slot, state: State) -> bool:
        shown, entry = self._shown[slot], state.get(slot.param, {})
        if not shown:
            return any(entry.get(key) is not None for key in slot.program.states)
        return not all(seen.is_intact(entry.get(key)) for key, seen in shown.items())

    def _let_go(self, slot: Slot, entry: dict[str, Any], keep_values: bool) -> None:
        """A replaced tensor that someone still holds, as in an older state dict, stays as it is."""
        shown = self._shown[slot]
        for key in [key for key, seen in shown.items() if not seen.is_intact(entry.get(key))]:
            reference = weakref.ref(private.local_shard(shown.pop(key).tensor))
            if keep_values and (held := reference()) is not None:
                held.data = held.clone()

    def _settle(self, state: State, cohorts: Sequence[Sequence[Slot]], in_place: bool) -> None:
        # Two entries that hold one tensor would be written at once.
        taken = {seen.address for shown in self._shown.values() for seen in shown.values()}
        taken.update(private.local_shard(slot.param).data_ptr() for slot in self._shown)
        for slots in filter(None, cohorts):
            program, entries = slots[0].program, [state.get(slot.param, {}) for slot in slots]
            for key in program.states:
                open_ = [
                    (s, e) for s, e in zip(slots, entries, strict=True) if key not in self._shown[s]
                ]
                if in_place:
                    for slot, entry in open_:
                        _fill(slot, key, entry, is_zero=False)
                else:
                    self._house(program.state_ref(key), open_, taken)
            for slot, entry in zip(slots, entries, strict=True):
                given = {key for key in program.states if entry.get(key) is not None}
                for key, spec in program.states.items():
                    if spec.implied_by and spec.implied_by not in given:
                        slot.homes[program.state_ref(key)].zero_()
                if given:
                    self._show(slot, entry)
        self._remember(state)

    def _house(self, ref: Ref, entries: list[tuple[Slot, Any]], taken: set[int]) -> None:
        key, homeless = ref.name, []
        for slot, entry in entries:
            value = entry.get(key)
            is_usable = _is_usable(value, slot, ref, taken)
            if is_usable and (is_distributed(value) or memory.why_unmovable(value)):
                slot.homes[ref] = memory.as_real(private.local_shard(value).detach())
                self._note(slot, key, value)
            else:
                homeless.append((slot, entry, is_usable))
        if not homeless:
            return
        first = homeless[0][0]
        layouts = [slot.layout_of(ref.unit) for slot, *_ in homeless]
        homes = memory.allocate(layouts, first.program.dtypes[ref], first.device)
        for (slot, entry, is_usable), home in zip(homeless, homes, strict=True):
            slot.homes[ref] = home
            if is_usable:
                memory.move(entry[key], home)
                self._note(slot, key, entry[key])
            else:
                _fill(slot, key, entry, is_zero=True)

    def _show(self, slot: Slot, entry: dict[str, Any]) -> None:
        param, program = slot.param, slot.program
        for key, spec in program.states.items():
            # Unless steps can be skipped, the entry's other keys say all that such a flag does.
            if spec.implied_by and not program.may_skip:
                entry.pop(key, None)
                self._shown[slot].pop(key, None)
            elif key not in self._shown[slot]:
                tensor = slot.homes[program.state_ref(key)].detach()
                if spec.per == "element":
                    tensor = (
                        torch.view_as_complex(tensor).detach() if param.is_complex() else tensor
                    )
                    tensor = distribute_like(tensor, param)
                entry[key] = tensor
                self._note(slot, key, tensor)

    def _note(self, slot: Slot, key: str, tensor: Tensor) -> None:
        local = private.local_shard(tensor)
        self._shown[slot][key] = _Shown(tensor, local.data_ptr(), form_of(local))

    def _remember(self, state: State) -> None:
        tensors = [seen.tensor for shown in self._shown.values() for seen in shown.values()]
        self._ids = set(map(id, tensors))
        self._watch = Watch(state, list(map(private.local_shard, tensors)))


def _is_usable(value: Any, slot: Slot, ref: Ref, taken: set[int]) -> bool:
    """Whether the tensor can be the state's home as it is. If so, its memory is then taken."""
    if not isinstance(value, Tensor) or value.requires_grad or value.is_inference():
        return False
    like = slot.param if ref.unit == "element" else None
    if any(
        getattr(value, a, None) != getattr(like, a, None) for a in ("device_mesh", "placements")
    ):
        return False
    local = private.local_shard(value)
    if not slot.can_read(local, ref) or local.data_ptr() in taken:
        return False
    taken.add(local.data_ptr())
    return True


def _fill(slot: Slot, key: str, entry: dict[str, Any], is_zero: bool) -> None:
    spec, home = slot.program.states[key], slot.homes[slot.program.state_ref(key)]
    if entry.get(key) is not None:
        _copy_in(home, entry[key], spec, slot.param)
    elif spec.implied_by and entry.get(spec.implied_by) is not None:
        # A flag that was not saved, or whose buffer the user has just supplied.
        home.fill_(1)
    elif spec.initial or not is_zero:
        home.fill_(spec.initial)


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
