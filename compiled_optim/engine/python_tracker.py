"""The tracker's short cut where its library is missing, as in GPU images without a C++ compiler.

Once the same weights have had gradients for a few steps, each of the tracker's loops becomes one
call of a built-in, over all tensors.
"""

import math
from array import array
from collections.abc import Sequence
from itertools import compress, repeat
from operator import attrgetter, floordiv, is_not
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compiled_optim._torch.guards import Guard, guard_of
from compiled_optim.compiler.operands import GRAD, WEIGHT

from . import native
from .compiled import CompiledPasses
from .storage import tracker
from .storage.slot import Slot
from .storage.tracker import Tracked

# Learning costs as much as a few steps, so each attempt doubles the wait for the next, up to this.
_LONGEST_WAIT = 64
_get_grad = attrgetter("grad")


class _TablePart(NamedTuple):
    """What stays the same of one cohort's part of the address table."""

    passes: CompiledPasses
    itemsize: int
    # For each slot, its place among the gradients that there are, or -1 if it needs no address.
    places: list[int]
    unaddressed: int
    weights: array
    statuses: bytes


class PythonTracker:
    def __init__(self, params: list[Tensor], compiled: Sequence[CompiledPasses]) -> None:
        self._params, self._compiled = params, compiled
        self._slots = {slot.param_index: slot for passes in compiled for slot in passes.slots}
        # Which parameters had a gradient in the last step, and where their weights lay.
        self._present = b""
        self._addresses: list[int] = []
        self._equal_steps = 0
        self._wait = 1
        self._guard: Guard | None = None
        self._parts: list[_TablePart] = []

    def take(self) -> tuple[Tracked, bool] | None:
        """As `Tracker.take`."""
        native.poll()
        if tracker.library:
            return None
        all_grads = list(map(_get_grad, self._params))
        present = bytes(map(is_not, all_grads, repeat(None)))
        weights, grads = list(compress(self._params, present)), list(compress(all_grads, present))
        is_new = self._guard is None
        if is_new:
            self._learn_when_steady(present, weights, grads)
        is_usual = (
            self._guard is not None
            and present == self._present
            and self._guard(*weights, *grads)
            and _addresses(weights) == self._addresses
        )
        if not (is_usual and self._fill_table(grads)):
            self._guard = None
            return None
        # Kernels write by address, so autograd must be told of the change.
        torch.autograd.graph.increment_version(weights)
        return Tracked(grads), is_new

    def _fill_table(self, grads: list[Tensor]) -> bool:
        """False if a gradient has been freed, or is misaligned."""
        addresses = [*_addresses(grads), 0]
        for part in self._parts:
            own = list(map(addresses.__getitem__, part.places))
            if own.count(0) != part.unaddressed or math.gcd(part.itemsize, *own) != part.itemsize:
                return False
            part.passes.fill_table(part.weights, _in_elements(own, part.itemsize), part.statuses)
        return True

    def _learn_when_steady(self, present: bytes, weights: list[Tensor], grads: list[Any]) -> None:
        self._equal_steps = self._equal_steps + 1 if present == self._present else 0
        self._present = present
        if self._equal_steps < self._wait:
            return
        self._equal_steps, self._wait = 0, min(2 * self._wait, _LONGEST_WAIT)
        indices = list(compress(range(len(present)), present))
        if not all(map(_is_read_in_place, map(self._slots.get, indices), weights, grads)):
            return
        self._addresses = _addresses(weights)
        place_of = {index: place for place, index in enumerate(indices)}
        addresses = [*self._addresses, 0]
        self._parts = [_part_of(passes, place_of, addresses) for passes in self._compiled]
        self._guard = guard_of([*weights, *grads])


def _is_read_in_place(slot: Slot | None, weight: Tensor, grad: Tensor) -> bool:
    if slot is None or weight.is_inference():
        return False
    return slot.can_read(weight, WEIGHT) and slot.can_read(grad, GRAD)


def _part_of(passes: CompiledPasses, place_of: dict[int, int], addresses: list[int]) -> _TablePart:
    itemsize = passes.program.dtypes[WEIGHT].itemsize
    places = [place_of.get(slot.param_index, -1) if slot.numel else -1 for slot in passes.slots]
    weights = _in_elements([addresses[place] for place in places], itemsize)
    statuses = bytes(slot.param_index in place_of for slot in passes.slots)
    return _TablePart(passes, itemsize, places, places.count(-1), weights, statuses)


def _addresses(tensors: list[Tensor]) -> list[int]:
    return list(map(Tensor.data_ptr, tensors))


def _in_elements(addresses: list[int], itemsize: int) -> array:
    return array("q", list(map(floordiv, addresses, repeat(itemsize))))
