"""Keeps the groups' numbers, and those given to a step, in float64 tables on the devices."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from . import memory
from .geometry import round_up
from .recorder import Ref

Group = dict[str, Any]


class Hypers:
    def __init__(
        self,
        refs: Collection[Ref],
        groups: int,
        devices: Collection[torch.device],
        check_group: Callable[[Group], None],
    ) -> None:
        self._names = [ref.name for ref in refs if ref.role == "hyper"]
        self._given = {ref.name: 0.0 for ref in refs if ref.role == "given"}
        self._check_group = check_group
        self._pushed: list[Any] | None = None

        # Every row has an even length, which keeps it aligned.
        self._padding = [0.0] * (groups % 2)
        sizes = {Ref("hyper", name): groups for name in self._names}
        sizes.update({Ref("given", name): 1 for name in self._given})
        lengths = [round_up(size, 2) for size in sizes.values()]
        self._tables = [torch.zeros(sum(lengths), dtype=torch.float64, device=d) for d in devices]
        self.rows = {
            table.device: {
                ref: row[:size]
                for (ref, size), row in zip(sizes.items(), table.split(lengths), strict=True)
            }
            for table in self._tables
        }

    def push(self, groups: Sequence[Group], given: Mapping[str, Any]) -> dict[int, Tensor]:
        """Send changed floats to the devices, and return the numbers that are tensors."""
        values: list[Any] = []
        for name, item in self._names:
            column = [group.get(name) for group in groups]
            values += column if item is None else [value and value[item] for value in column]
            values += self._padding
        for name, last in self._given.items():
            value = given.get(name, last)
            self._given[name] = 0.0 if isinstance(value, Tensor) else value
            values += (value, 0.0)

        tensors = {cell: value for cell, value in enumerate(values) if isinstance(value, Tensor)}
        for cell in tensors:
            values[cell] = 0.0
        if values != self._pushed or any(tensor.numel() != 1 for tensor in tensors.values()):
            for group in groups:
                self._check_group(group)
            self._upload(values)
        return tensors

    def read_tensors(self, tensors: Mapping[int, Tensor]) -> None:
        """Copy tensor-valued numbers in. This is part of the step, so a replay follows them."""
        for table in self._tables:
            for cell, tensor in tensors.items():
                if tensor.is_cpu and memory.is_capturing(table.device):
                    raise RuntimeError(
                        "a CUDA graph cannot follow a CPU tensor: give lr and the other "
                        "hyper-parameters as floats, or as tensors on the parameters' device"
                    )
                table[cell].copy_(tensor.detach().reshape(()), non_blocking=table.is_cuda)

    def _upload(self, values: list[Any]) -> None:
        if any(memory.is_capturing(table.device) for table in self._tables):
            # A copy made now would be replayed for ever.
            warnings.warn(
                "hyper-parameters have changed since the last step, and the graph will see that "
                "only after optimizer.sync_hyperparameters(): call it before capture or replay",
                stacklevel=2,
            )
            return
        numbers = [0.0 if value is None else float(value) for value in values]
        for table in self._tables:
            table.copy_(memory.upload(numbers, torch.float64, table.device))
        self._pushed = values


def is_zero(number: Any) -> bool:
    """Whether the host knows the number to be 0; it never reads a tensor to find out."""
    return not isinstance(number, Tensor) and number == 0
