"""The tables on the devices in which kernels find the groups' numbers and a step's arguments.

Floats are uploaded outside any graph, so a scheduler can change them. Tensors, and the arguments of
one call of `step`, are written by the step itself, so that a graph repeats that.

Ordinary steps and this package's graphs share their tables. A graph of the user's own gets others,
which hold the numbers of its capture until the user asks for new ones.
"""

import ctypes
import struct
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compiled_optim._torch import cuda
from compiled_optim.compiler.operands import Ref, Role, step_input_ref
from compiled_optim.devices import kind_of, widest_dtype

from . import memory
from .staging import StagingBuffer

# Stands in a list of values for a number that the step itself writes.
WRITTEN_IN_STEP = object()


class TableEntry(NamedTuple):
    """Where one number of one group lies in a table."""

    place: int
    group: int
    name: str
    # Its index in a tuple such as `betas`.
    item: int | None


class TableLayout:
    """A row for each number of the groups, and after those one for each setting or argument."""

    def __init__(self, used: Sequence[Collection[Ref]]) -> None:
        """`used` has the operands of each group's programs."""
        refs = dict.fromkeys(ref for own in used for ref in own)
        of_groups = [ref for ref in refs if ref.role is Role.HYPER]
        others = [ref for ref in refs if ref.role is Role.STEP_INPUT]
        self.row_lengths = dict.fromkeys(of_groups, len(used)) | dict.fromkeys(others, 1)

        # Every row starts at an even place, which keeps it aligned.
        self.row_starts: dict[Ref, int] = {}
        self.length = 0
        for ref, length in self.row_lengths.items():
            self.row_starts[ref] = self.length
            self.length += memory.round_up(length, 2)

        self.entries = [
            TableEntry(self.row_starts[ref] + group, group, *ref.name)
            for ref in of_groups
            for group, own in enumerate(used)
            if ref in own
        ]
        self.setting_places: dict[str, int] = {ref.name: self.row_starts[ref] for ref in others}


class TableSet:
    """One table on each device. All hold the same numbers."""

    def __init__(
        self, layout: TableLayout, values: list[Any], spare_cells: Mapping[torch.device, int]
    ) -> None:
        """On a GPU, so many 64-bit cells follow the table, to be uploaded along with it."""
        self.tables: list[Tensor] = []
        self.rows: dict[torch.device, dict[Ref, Tensor]] = {}
        self.staging: dict[torch.device, StagingBuffer] = {}
        self._writers: list[Callable[[list[float]], Any]] = []
        for device, spare in spare_cells.items():
            with cuda.outside_capture(device), torch.inference_mode(False):
                self._add_table(device, layout, values, spare if device.type == "cuda" else 0)
        # What the tables hold, or will after `flush`. None if an interrupt has left that open.
        self.values: list[Any] | None = values

    def _add_table(
        self, device: torch.device, layout: TableLayout, values: list[Any], spare: int
    ) -> None:
        whole = memory.upload(_as_floats(values) + [0.0] * spare, widest_dtype(device), device)
        table = whole[: layout.length]
        self.tables.append(table)
        self.rows[device] = {
            ref: table.narrow(0, layout.row_starts[ref], length)
            for ref, length in layout.row_lengths.items()
        }
        if device.type == "cuda":
            self.staging[device] = StagingBuffer(whole)
        self._writers.append(_writer_of(table, self.staging.get(device)))

    def write(self, values: list[Any]) -> None:
        """A GPU gets them only with the next `flush`."""
        numbers = _as_floats(values)
        self.values = None
        for write in self._writers:
            write(numbers)
        self.values = values

    def flush(self) -> None:
        for buffer in self.staging.values():
            if buffer.pending:
                buffer.flush()


class HyperTables:
    """The shared tables, and those of the user's graphs.

    Where a method takes `tensors`, those are the numbers that are tensors, by their places.
    """

    def __init__(self, layout: TableLayout, spare_cells: Mapping[torch.device, int]) -> None:
        self.layout = layout
        self.is_capturing = cuda.capture_check(spare_cells)
        self.shared = TableSet(layout, [None] * layout.length, spare_cells)
        # Those that the open step reads, and whether that step is being captured.
        self.current = self.shared
        self.is_step_captured = False
        self._devices = list(spare_cells)
        # Each with the places that its graph writes itself.
        self._of_user_graphs: list[tuple[TableSet, set[int]]] = []

    def open_step(self, values: list[Any], tensors: Mapping[int, Tensor], is_ours: bool) -> None:
        """Choose the step's tables. `is_ours` says that any capture is this package's."""
        self.current = self.shared
        self.is_step_captured = self.is_capturing()
        if not self.is_step_captured:
            return
        if not is_ours:
            self.current = self._tables_for_user_graph(values, set(tensors))
        elif self.shared.values != values:
            warnings.warn(
                "hyper-parameters have changed inside a captured function, and its first replay "
                "will not see that: change them outside it",
                stacklevel=2,
            )

    def write_in_step(self, tensors: Mapping[int, Tensor], arguments: Mapping[str, Any]) -> None:
        self.flush()  # a later upload would overwrite them
        for table in self.current.tables:
            rows = self.current.rows[table.device]
            for place, tensor in tensors.items():
                _write(table[place], tensor)
            for name, value in arguments.items():
                if (row := rows.get(step_input_ref(name))) is not None:
                    _write(row, value)

    def sync_user_graphs(self, values: list[Any], tensors: Mapping[int, Tensor]) -> None:
        for table_set, written_by_graph in self._of_user_graphs:
            if values != table_set.values:
                table_set.write(values)
                table_set.flush()
            for place in tensors.keys() - written_by_graph:
                for table in table_set.tables:
                    _write(table[place], tensors[place])

    def flush(self) -> None:
        """Upload what has been written, unless that would become a part of a graph."""
        if self.shared.staging and not self.is_capturing():
            self.shared.flush()

    def is_flushed(self) -> bool:
        return not any(buffer.pending for buffer in self.shared.staging.values())

    def _tables_for_user_graph(self, values: list[Any], written: set[int]) -> TableSet:
        """Graphs that begin with equal numbers share tables, so a sync has fewer uploads."""
        for table_set, written_by_graph in self._of_user_graphs:
            if table_set.values == values and written_by_graph == written:
                return table_set
        table_set = TableSet(self.layout, values, dict.fromkeys(self._devices, 0))
        self._of_user_graphs.append((table_set, written))
        return table_set


def _as_floats(values: list[Any]) -> list[float]:
    return [0.0 if value is None or value is WRITTEN_IN_STEP else float(value) for value in values]


def _writer_of(table: Tensor, staging: StagingBuffer | None) -> Callable[[list[float]], Any]:
    if staging is not None:
        pack = struct.Struct(f"{len(table)}d").pack
        return lambda numbers: staging.write(0, pack(*numbers))
    if table.is_cpu and table.dtype == torch.float64:
        # A scheduler changes a number at every step, and on a CPU two torch calls to write it
        # would be a twentieth of a small model's step.
        cells = (ctypes.c_double * len(table)).from_address(table.data_ptr())
        return partial(cells.__setitem__, slice(None))
    return lambda numbers: table.copy_(torch.tensor(numbers, dtype=table.dtype, device="cpu"))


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
