"""Keeps the groups' numbers, and those given to a step, in tables on the devices.

Floats that a scheduler may change are pushed outside any graph. Tensors, and the arguments of one
call of `step`, are written by the step itself, so that a graph repeats that.
"""

import ctypes
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, is_tensor

from .._torch import cuda
from ..compiler.operands import Ref, Role, given
from ..devices import kind_of, widest_dtype
from . import memory

Group = dict[str, Any]

# Stands in the host's list for a number that the step writes.
_IN_STEP = object()


class Hypers:
    def __init__(
        self,
        used: Sequence[Collection[Ref]],
        devices: Collection[torch.device],
        check_group: Callable[[Group], None],
    ) -> None:
        """`used` has the operands of each group's programs."""
        refs, groups = dict.fromkeys(ref for own in used for ref in own), len(used)
        hypers, givens = ([r for r in refs if r.role is role] for role in (Role.HYPER, Role.GIVEN))
        self._names: list[Any] = [(*ref.name, [ref in own for own in used]) for ref in hypers]
        self._settings: dict[str, Any] = {ref.name: _IN_STEP for ref in givens}
        self._check_group = check_group
        self._pushed: list[Any] | None = None
        # Where the numbers lie that rules keep in the groups, by name and then by group.
        self.cells: dict[str, list[Tensor | None]] = {}
        # The numbers that were tensors at the last push, by their place in a table.
        self.tensors: dict[int, Tensor] = {}
        # Whether none of them was in a list or an array.
        self.are_immutable = True

        # Every row has an even length, which keeps it aligned.
        self._padding = [0.0] * (groups % 2)
        sizes = dict.fromkeys(hypers, groups) | dict.fromkeys(givens, 1)
        lengths = [memory.round_up(size, 2) for size in sizes.values()]
        self._tables = [torch.zeros(sum(lengths), dtype=widest_dtype(d), device=d) for d in devices]
        # A scheduler changes a number at every step, and on a CPU two torch calls to write it
        # would be a twentieth of a small model's step.
        self._arrays: list[Any] = [
            (ctypes.c_double * len(table)).from_address(table.data_ptr())
            if table.is_cpu and table.dtype == torch.float64
            else None
            for table in self._tables
        ]
        self.rows = {
            table.device: {
                ref: row[:size]
                for (ref, size), row in zip(sizes.items(), table.split(lengths), strict=True)
            }
            for table in self._tables
        }

    def push(self, groups: Sequence[Group], settings: Mapping[str, Any], are_valid: bool) -> None:
        """Send changed floats to the devices. A setting that is left out keeps its value."""
        values: list[Any] = []
        self.are_immutable = True
        for name, item, users in self._names:
            cells = self.cells.get(name)
            for index, (group, is_used) in enumerate(zip(groups, users, strict=True)):
                value: Any = (cells[index] if cells else group.get(name)) if is_used else None
                if item is not None and value is not None:
                    self.are_immutable &= type(value) is tuple
                    value = value[item]
                if type(value) is not float and _is_array(value):
                    self.are_immutable, value = False, value.item()
                values.append(value)
            values += self._padding
        for name, last in self._settings.items():
            self._settings[name] = settings.get(name, last)
            if type(value := self._settings[name]) is not float and _is_array(value):
                self.are_immutable, value = False, value.item()
            values += (value, 0.0)

        tensors = {c: v for c, v in enumerate(values) if type(v) is not float and is_tensor(v)}
        for cell in tensors:
            values[cell] = _IN_STEP
        is_new = values != self._pushed
        if (is_new and not are_valid) or any(tensor.numel() != 1 for tensor in tensors.values()):
            for group in groups:
                self._check_group(group)
        if is_new:
            self._upload(values)
        self.tensors = tensors

    def write(self, *arguments: Mapping[str, Any]) -> None:
        """The step's own part: copy in the numbers that are tensors, and its arguments."""
        for table in self._tables if self.tensors or self._settings else ():
            rows = self.rows[table.device]
            for cell, tensor in self.tensors.items():
                _write(table[cell], tensor)
            for name, value in (item for named in arguments for item in named.items()):
                if (row := rows.get(given(name))) is not None:
                    _write(row, value)

    def _upload(self, values: list[Any]) -> None:
        if any(cuda.is_capturing(table.device) for table in self._tables):
            # A copy made now would be replayed for ever.
            warnings.warn(
                "hyper-parameters have changed since the last step, and the graph will see that "
                "only after optimizer.sync_hyperparameters(): call it before capture or replay",
                stacklevel=2,
            )
            return
        numbers = [0.0 if value is None or value is _IN_STEP else float(value) for value in values]
        self._pushed = None
        for table, array in zip(self._tables, self._arrays, strict=True):
            if array is None:
                memory.overwrite(table, numbers)
            else:
                array[:] = numbers
        self._pushed = values


def _is_array(value: Any) -> bool:
    """NumPy's numbers and arrays, which can change in place."""
    return not isinstance(value, Tensor) and getattr(value, "size", None) == 1


def _write(cell: Tensor, value: Any) -> None:
    if not isinstance(value, Tensor):
        cell.fill_(value)
    elif value.is_cpu and not cell.is_cpu and cuda.is_capturing(cell.device):
        raise RuntimeError(
            "a CUDA graph cannot follow a CPU tensor: give lr and the other "
            "hyper-parameters as floats, or as tensors on the parameters' device"
        )
    else:
        cell.copy_(value.detach().reshape(()), non_blocking=kind_of(cell.device).pins_memory)


def is_zero(number: Any) -> bool:
    """Whether the host knows the number to be 0; it never reads a tensor to find out."""
    return not isinstance(number, Tensor) and number == 0
