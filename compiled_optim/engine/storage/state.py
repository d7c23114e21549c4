"""Gives state its memory, and follows what a user does to `optimizer.state`.

`optimizer.state` is the truth. New state is cut from flat buffers. A tensor that a user puts in
its place is updated where it lies, if a kernel can read it, and else replaced by a copy.
"""

import warnings
import weakref
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compiled_optim._torch import private
from compiled_optim.compiler.operands import Ref
from compiled_optim.compiler.program import Program
from compiled_optim.compiler.states import SHAPED, StateSpec

from . import histories, memory
from .coded import conform, specs_as_found
from .sharding import distribute_like, is_distributed, local_part
from .slot import Slot, is_large, why_valueless
from .watch import StateWatch, form_of

State = MutableMapping[Tensor, Any]


class _Shown(NamedTuple):
    """A tensor in a state entry, and the memory and form that it had when it was put there."""

    # A large one is held weakly.
    get: Callable[[], Tensor | None]
    address: int
    form: Any

    def is_intact(self, value: Any) -> bool:
        if (held := self.get()) is None or value is not held:
            return False
        local = private.local_shard(held)
        return form_of(local) == self.form


def check_entry(value: Any, spec: StateSpec, param: Tensor, what: str) -> None:
    if isinstance(value, Tensor) and (lack := why_valueless(private.local_shard(value))):
        raise ValueError(f"{what} {lack}")
    if spec.per == "tensor":
        if not (value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, Real)):
            found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else repr(value)
            raise ValueError(f"{what} must be one number, but has {found}")
        return
    if not isinstance(value, Tensor):
        raise ValueError(f"{what} must be a tensor, not {type(value).__name__}")
    if value.shape != (shape := spec.shape_for(param.shape)):
        raise ValueError(f"{what} has shape {tuple(value.shape)}, but needs {shape}")
    if value.is_complex() != param.is_complex():
        raise ValueError(f"{what} has dtype {value.dtype}, but the parameter has {param.dtype}")


def check_entries(slots: Iterable[Slot], state: State) -> None:
    for slot in slots:
        if not (entry := state.get(slot.param)):
            continue
        for key, spec in specs_as_found(entry, slot.program).items():
            if entry.get(key) is not None or key not in slot.program.states:
                check_entry(entry.get(key), spec, slot.param, f"the state {key!r} of {slot.name}")


def initial_entry(param: Tensor, program: Program) -> dict[str, Tensor]:
    """State as it is before the first update, for optimizers that show it from the start."""
    entry, weight = {}, memory.as_real(private.local_shard(param))
    for key, spec in program.states.items():
        if spec.per == "element":
            buffer = memory.zeros_like(weight, spec.dtype)
        else:
            buffer = weight.new_empty(spec.shape_for(weight.shape), dtype=spec.dtype)
        entry[key] = _as_shown(spec.reset(buffer), spec, param)
    return entry


class StateBuffers:
    """Each of the `cohorts` lists slots that share a program and a device.

    `on_drop` is called when the user has dropped a large tensor, whose memory this still holds.
    """

    def __init__(
        self, cohorts: Sequence[Sequence[Slot]], state: State, on_drop: Callable[..., None]
    ) -> None:
        self._cohorts = cohorts
        self._on_drop = on_drop
        self.watch = StateWatch()
        self._conform(state)
        for slots in cohorts:
            histories.attach(slots)
        self._shown: dict[Slot, dict[str, _Shown]] = {s: {} for slots in cohorts for s in slots}
        # The slots whose edits are being taken. After an interrupt, the next attempt has them too.
        self._unfinished: set[Slot] = set()
        self._take_entries(state, cohorts, in_place=False)
        self.remember(state)

    def take_edits(self, state: State, *, in_place: bool, show_again: bool) -> None:
        """Follow replaced tensors and reset deleted ones. That is finished only by `remember`.

        `in_place` keeps every buffer, and copies into it. `show_again` brings deleted entries back
        at once, since a graph's replay would not.
        """
        check_entries(self._shown, state)
        self.watch.forget()
        self._conform(state)
        edited = [[s for s in slots if self._is_edited(s, state)] for slots in self._cohorts]
        flat = [slot for slots in edited for slot in slots]
        self._unfinished.update(flat)
        for slot in flat:
            self._let_go(slot, state.get(slot.param, {}), keep_values=in_place)
        self._take_entries(state, edited, in_place)
        if show_again:
            for slot in flat:
                self._show(slot, state)

    def remember(self, state: State) -> None:
        """Take the state as it is now to be unchanged."""
        self.watch = StateWatch()
        for shown in self._shown.values():
            self.watch.add(seen.get for seen in shown.values())
        self._unfinished.clear()
        self.watch.remember(state)

    def show(self, state: State, slots: Iterable[Slot]) -> None:
        """Give entries to tensors that get their first update, as torch's optimizers do."""
        if unseen := [slot for slot in slots if not self._shown[slot] and slot.program.states]:
            self.watch.forget()
            self._unfinished.update(unseen)
            with torch.inference_mode(False), torch.no_grad():
                for slot in unseen:
                    self._show(slot, state)
                    self.watch.add(seen.get for seen in self._shown[slot].values())
            self._unfinished.clear()
            self.watch.remember(state)

    def shown_ids(self) -> set[int]:
        return {id(seen.get()) for shown in self._shown.values() for seen in shown.values()}

    def _conform(self, state: State) -> None:
        for slot in (slot for slots in self._cohorts for slot in slots):
            conform(state.get(slot.param, {}), slot.program, slot.param)

    def _is_edited(self, slot: Slot, state: State) -> bool:
        shown, entry = self._shown[slot], state.get(slot.param, {})
        if slot in self._unfinished:
            return True
        if not shown:
            return any(entry.get(key) is not None for key in slot.program.states)
        return not all(seen.is_intact(entry.get(key)) for key, seen in shown.items())

    def _let_go(self, slot: Slot, entry: dict[str, Any], keep_values: bool) -> None:
        """A replaced tensor that someone still holds, as in an older state dict, stays as it is."""
        shown = self._shown[slot]
        for key in [key for key, seen in shown.items() if not seen.is_intact(entry.get(key))]:
            if (held := shown.pop(key).get()) is not None and keep_values:
                reference = weakref.ref(private.local_shard(held))
                del held
                if (held := reference()) is not None:
                    held.data = held.clone()

    def _take_entries(
        self, state: State, cohorts: Sequence[Sequence[Slot]], in_place: bool
    ) -> None:
        # Two entries that hold one tensor would be written at once.
        taken = {seen.address for shown in self._shown.values() for seen in shown.values()}
        taken.update(private.local_shard(slot.param).data_ptr() for slot in self._shown)
        for slots in filter(None, cohorts):
            program, entries = slots[0].program, [state.get(slot.param, {}) for slot in slots]
            for key in program.states:
                pairs = zip(slots, entries, strict=True)
                without_memory = [
                    (slot, entry) for slot, entry in pairs if key not in self._shown[slot]
                ]
                if in_place:
                    for slot, entry in without_memory:
                        _fill(slot, key, entry, is_zero=False)
                else:
                    self._give_memory(program.state_ref(key), without_memory, taken)
            if any(entries):
                memory.finish_copies(slots[0].device)
            for slot, entry in zip(slots, entries, strict=True):
                given = {key for key in program.states if entry.get(key) is not None}
                for key, spec in program.states.items():
                    if spec.implied_by and spec.implied_by not in given:
                        slot.buffers[program.state_ref(key)].zero_()
                if given:
                    self._show(slot, state)

    def _give_memory(self, ref: Ref, entries: list[tuple[Slot, Any]], taken: set[int]) -> None:
        key, unplaced = ref.name, []
        for slot, entry in entries:
            value = entry.get(key)
            is_usable = _is_usable(value, slot, ref, taken)
            if is_usable and _must_stay(value, ref):
                slot.buffers[ref] = memory.as_real(_as_read(value, ref).detach())
                self._note(slot, key, value)
            else:
                unplaced.append((slot, entry, is_usable))
        if not unplaced:
            return
        first = unplaced[0][0]
        layouts = [slot.layout_of(ref) for slot, *_ in unplaced]
        spec = first.program.states[key]
        # Matrix functions take a batch's state as one view.
        buffers = memory.allocate(layouts, spec.dtype, first.device, large_too=spec.per == SHAPED)
        for (slot, entry, is_usable), buffer in zip(unplaced, buffers, strict=True):
            slot.buffers[ref] = buffer
            if not is_usable:
                _warn_if_widened(entry.get(key), buffer, slot, key)
                _warn_if_unshared(entry.get(key), buffer, slot, key)
                _fill(slot, key, entry, is_zero=True)
        moving = {slot: entry[key] for slot, entry, is_usable in unplaced if is_usable}
        memory.move([*moving.values()], [slot.buffers[ref] for slot in moving])
        for slot, tensor in moving.items():
            self._note(slot, key, tensor)

    def _show(self, slot: Slot, state: State) -> None:
        param, program, new = slot.param, slot.program, {}
        if not program.states:
            return
        entry = state.setdefault(param, {})
        for key, spec in program.states.items():
            # Unless steps can be skipped, the entry's other keys say all that such a flag does.
            if spec.implied_by and not program.may_skip:
                entry.pop(key, None)
                self._shown[slot].pop(key, None)
            elif key not in self._shown[slot]:
                new[key] = _as_shown(slot.buffers[program.state_ref(key)], spec, param)
        # At once, so that a checkpoint that is saved after Ctrl-C has no half of an entry.
        entry.update(new)
        for key, tensor in new.items():
            self._note(slot, key, tensor)

    def _note(self, slot: Slot, key: str, tensor: Tensor) -> None:
        local = private.local_shard(tensor)
        get = weakref.ref(tensor, self._on_drop) if is_large(local) else lambda: tensor
        self._shown[slot][key] = _Shown(get, local.data_ptr(), form_of(local))


def _follows_shards(spec: StateSpec) -> bool:
    return spec.unit not in ("tensor", "column", SHAPED)


def _as_shown(buffer: Tensor, spec: StateSpec, param: Tensor) -> Tensor:
    if not _follows_shards(spec):
        return buffer.detach()
    tensor = torch.view_as_complex(buffer) if param.is_complex() else buffer
    return distribute_like(tensor.detach(), param, spec.shape_for(param.shape))


def _warn_if_widened(value: Any, buffer: Tensor, slot: Slot, key: str) -> None:
    """Unless we narrowed it ourselves, whoever put it there has counted on its size."""
    is_narrow = getattr(value, "dtype", None) == torch.bfloat16 != slot.param.dtype
    if is_narrow and buffer.itemsize > 2 and buffer.ndim and not slot.program.has_state_bits:
        warnings.warn(
            f"the state {key!r} was given in bfloat16, and is kept in {buffer.dtype} from now on: "
            "pass state_bits=16 to keep it narrow, or state_bits=32 to widen it in silence",
            stacklevel=1,
        )


def _warn_if_unshared(value: Any, buffer: Tensor, slot: Slot, key: str) -> None:
    is_plain = (
        isinstance(value, Tensor) and value.layout == torch.strided and private.is_plain(value)
    )
    if is_plain and value.is_cpu and value.numel() and value.is_shared():
        warnings.warn(
            f"the state {key!r} of {slot.name} is no longer in shared memory: to stay there, it "
            f"needs its own memory, {buffer.dtype} numbers, and the parameter's device and strides",
            stacklevel=1,
        )


def _as_read(value: Tensor, ref: Ref) -> Tensor:
    """One number may come in any shape, as with `torch.zeros(1)`."""
    local = private.local_shard(value)
    return local.view(()) if ref.unit == "tensor" and local.ndim else local


def _must_stay(value: Tensor, ref: Ref) -> bool:
    is_reshaped = ref.unit == "tensor" and value.ndim > 0
    return is_reshaped or is_distributed(value) or bool(memory.why_unmovable(value))


def _is_usable(value: Any, slot: Slot, ref: Ref, taken: set[int]) -> bool:
    """Whether the tensor can be the state's buffer as it is. If so, its memory is then taken."""
    if not isinstance(value, Tensor) or value.requires_grad or value.is_inference():
        return False
    if ref.unit == SHAPED:
        return False
    like = slot.param if _follows_shards(slot.program.states[ref.name]) else None
    for name in ("device_mesh", "placements"):
        if getattr(value, name, None) != getattr(like, name, None):
            return False
    local = _as_read(value, ref)
    if not slot.can_read(local, ref) or local.data_ptr() in taken:
        return False
    taken.add(local.data_ptr())
    return True


def _fill(slot: Slot, key: str, entry: dict[str, Any], is_zero: bool) -> None:
    spec, buffer = slot.program.states[key], slot.buffers[slot.program.state_ref(key)]
    if entry.get(key) is not None:
        _copy_in(buffer, entry[key], spec, slot.param)
    elif spec.implied_by and entry.get(spec.implied_by) is not None:
        # A flag that was not saved, or whose buffer the user has just supplied.
        buffer.fill_(1)
    elif not (spec.starts_at_zero and is_zero):
        spec.reset(buffer)


def _copy_in(buffer: Tensor, value: Any, spec: StateSpec, param: Tensor) -> None:
    if not isinstance(value, Tensor):
        buffer.fill_(value)
    elif _follows_shards(spec):
        source = memory.as_real(local_part(value.to_dense() if value.is_sparse else value, param))
        offset = source.data_ptr() - buffer.data_ptr()
        if offset or source.stride() != buffer.stride() or not private.is_plain(source):
            # It may be another view of the same memory, such as the transpose.
            buffer.copy_(source.clone() if 0 <= offset < buffer.nbytes else source)
    else:
        buffer.copy_(private.local_shard(value).detach().reshape(buffer.shape))
