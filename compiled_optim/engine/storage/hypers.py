"""Keeps the groups' numbers, and those given to a step, in tables on the devices.

Floats that a scheduler may change are pushed outside any graph. Tensors, and the arguments of one
call of `step`, are written by the step itself, so that a graph repeats that.

Ordinary steps and this package's graphs share their tables. A graph of the user's own gets others,
which hold the numbers of its capture until the user asks for new ones.
"""

import ctypes
import struct
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, is_tensor

from compiled_optim._torch import cuda
from compiled_optim.compiler.operands import Ref, Role, given
from compiled_optim.devices import kind_of, widest_dtype

from . import memory
from .staging import Mailbox

Group = dict[str, Any]

# Stands in the host's list for a number that the step writes.
_IN_STEP = object()


class Tables:
    """A table on each device, with a row for each operand. All hold the same numbers."""

    def __init__(
        self, sizes: Mapping[Ref, int], values: list[Any], room: Mapping[torch.device, int]
    ) -> None:
        """`room` has for each device the 64-bit cells that a GPU's mailbox has after the table."""
        # Every row has an even length, which keeps it aligned.
        lengths = [memory.round_up(size, 2) for size in sizes.values()]
        self.tensors: list[Tensor] = []
        self.rows: dict[torch.device, dict[Ref, Tensor]] = {}
        self.mailboxes: dict[torch.device, Mailbox] = {}
        self._writers: list[Callable[[list[float]], None]] = []
        for device, cells in room.items():
            numbers = _as_floats(values) + [0.0] * (cells if device.type == "cuda" else 0)
            with cuda.outside_capture(device), torch.inference_mode(False):
                whole = memory.upload(numbers, widest_dtype(device), device)
                self.tensors.append(table := whole[: len(values)])
                rows = zip(sizes.items(), table.split(lengths), strict=True)
                self.rows[device] = {ref: row[:size] for (ref, size), row in rows}
                if device.type == "cuda":
                    self.mailboxes[device] = Mailbox(whole)
            self._writers.append(_writer_of(table, self.mailboxes.get(device)))
        self.posted: list[Any] | None = values

    def post(self, values: list[Any]) -> None:
        """A GPU gets them only when its mailbox is sent."""
        numbers, self.posted = _as_floats(values), None
        for write in self._writers:
            write(numbers)
        self.posted = values

    def send(self) -> None:
        for mailbox in self.mailboxes.values():
            if mailbox.due:
                mailbox.send()


def _as_floats(values: list[Any]) -> list[float]:
    return [0.0 if value is None or value is _IN_STEP else float(value) for value in values]


def _writer_of(table: Tensor, mailbox: Mailbox | None) -> Callable[[list[float]], Any]:
    if mailbox is not None:
        pack, due = struct.Struct(f"{len(table)}d").pack, mailbox.due
        return lambda numbers: due.__setitem__(0, pack(*numbers))
    if table.is_cpu and table.dtype == torch.float64:
        # A scheduler changes a number at every step, and on a CPU two torch calls to write it
        # would be a twentieth of a small model's step.
        cells = (ctypes.c_double * len(table)).from_address(table.data_ptr())
        return partial(cells.__setitem__, slice(None))
    return lambda numbers: table.copy_(torch.tensor(numbers, dtype=table.dtype, device="cpu"))


class Hypers:
    def __init__(
        self,
        used: Sequence[Collection[Ref]],
        room: Mapping[torch.device, int],
        check_group: Callable[[Group], None],
    ) -> None:
        """`used` has the operands of each group's programs. For `room`, see `Tables`."""
        refs = dict.fromkeys(ref for own in used for ref in own)
        hypers, givens = ([r for r in refs if r.role is role] for role in (Role.HYPER, Role.GIVEN))
        self._sizes = dict.fromkeys(hypers, len(used)) | dict.fromkeys(givens, 1)
        self._devices, self._check_group = list(room), check_group
        self.is_capturing = cuda.capture_check(room)
        # The place in a table of each number that is used, with its group, name and item.
        pitch = memory.round_up(len(used), 2)
        self._places: list[Any] = [
            (row * pitch + group, group, *ref.name)
            for row, ref in enumerate(hypers)
            for group, own in enumerate(used)
            if ref in own
        ]
        self._blank = [0.0] * (len(hypers) * pitch)
        self._settings: dict[str, Any] = {ref.name: _IN_STEP for ref in givens}
        # What the last push has read.
        self._values: list[Any] = []
        # Where the numbers lie that rules keep in the groups, by name and then by group.
        self.cells: dict[str, list[Tensor | None]] = {}
        # The numbers that were tensors at the last push, by their place in a table.
        self.tensors: dict[int, Tensor] = {}
        # Whether none of them was in a list or an array.
        self.are_immutable = True

        self.shared = Tables(self._sizes, [None] * (len(self._blank) + 2 * len(givens)), room)
        # Those that the open step reads, and whether it is being captured.
        self.current, self.is_captured = self.shared, False
        # Those of the user's graphs, each with the places that its graph writes.
        self._of_graphs: list[tuple[Tables, set[int]]] = []

    def push(self, groups: Sequence[Group], settings: Mapping[str, Any], are_valid: bool) -> bool:
        """Post the numbers if they are new, and say whether they were. A capture posts nothing.

        A setting that is left out keeps its value.
        """
        values, tensors = self._read(groups, settings)
        is_doubtful = not are_valid and values != self._values
        if is_doubtful or (tensors and any(tensor.numel() != 1 for tensor in tensors.values())):
            for group in groups:
                self._check_group(group)
        self._values, self.tensors = values, tensors
        is_new = values != self.shared.posted
        if is_new and not self.is_capturing():  # a copy made then would be replayed for ever
            self.shared.post(values)
        return is_new

    def sync_graphs(self) -> None:
        """Give the user's own graphs the numbers of the last push."""
        for tables, written in self._of_graphs:
            if self._values != tables.posted:
                tables.post(self._values)
                tables.send()
            for place in self.tensors.keys() - written:
                for table in tables.tensors:
                    _write(table[place], self.tensors[place])

    def open(self, is_lent: bool, *arguments: Mapping[str, Any]) -> None:
        """The step's own part: choose its tables, and write its tensors and arguments there.

        `is_lent` says that a capture, if there is one, is this package's.
        """
        self.current, self.is_captured = self.shared, self.is_capturing()
        if self.is_captured and not is_lent:
            self.current = self._tables_for_graph()
        elif self.is_captured and self.shared.posted != self._values:
            warnings.warn(
                "hyper-parameters have changed inside a captured function, and its first replay "
                "will not see that: change them outside it",
                stacklevel=2,
            )
        if self.tensors or self._settings:
            self._write_in_step(arguments)

    def send(self) -> None:
        """Upload what has been posted, unless that would become a part of a graph."""
        if self.shared.mailboxes and not self.is_capturing():
            self.shared.send()

    def is_sent(self) -> bool:
        return not any(mailbox.due for mailbox in self.shared.mailboxes.values())

    def _write_in_step(self, arguments: Sequence[Mapping[str, Any]]) -> None:
        self.send()  # a later upload would overwrite them
        for table in self.current.tensors:
            rows = self.current.rows[table.device]
            for place, tensor in self.tensors.items():
                _write(table[place], tensor)
            for name, value in (item for named in arguments for item in named.items()):
                if (row := rows.get(given(name))) is not None:
                    _write(row, value)

    def _read(
        self, groups: Sequence[Group], settings: Mapping[str, Any]
    ) -> tuple[list[Any], dict[int, Tensor]]:
        values: list[Any] = self._blank.copy()
        tensors: dict[int, Tensor] = {}
        cells, self.are_immutable = self.cells, True
        for place, group, name, item in self._places:
            value: Any = cells[name][group] if name in cells else groups[group].get(name)
            if item is not None and value is not None:
                self.are_immutable &= type(value) is tuple
                value = value[item]
            values[place] = value if type(value) is float else self._listed(value, place, tensors)
        for name, last in self._settings.items():
            self._settings[name] = value = settings.get(name, last)
            values += (self._listed(value, len(values), tensors), 0.0)
        return values, tensors

    def _listed(self, value: Any, place: int, tensors: dict[int, Tensor]) -> Any:
        """What stands for the value in the host's list. A tensor is noted in `tensors`."""
        if is_tensor(value):
            tensors[place] = value
            return _IN_STEP
        if _is_array(value):
            self.are_immutable = False
            return value.item()
        return value

    def _tables_for_graph(self) -> Tables:
        """Graphs that begin with equal numbers share them, which spares `sync_graphs` uploads."""
        written = set(self.tensors)
        for tables, own in self._of_graphs:
            if tables.posted == self._values and own == written:
                return tables
        tables = Tables(self._sizes, self._values, dict.fromkeys(self._devices, 0))
        self._of_graphs.append((tables, written))
        return tables


def _is_array(value: Any) -> bool:
    """NumPy's numbers and arrays, which can change in place."""
    return getattr(value, "size", None) == 1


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
