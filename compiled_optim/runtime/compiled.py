"""Runs a cohort's stages as kernels that follow a table of addresses: a few launches a pass."""

import math
from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch import cuda
from ..backends import kernels, target
from ..backends.kernels import Need
from ..backends.launch import Kernel, Launch
from ..backends.source import ALIGNMENT, Access, Argument, TileKind, source_of
from ..compiler.lowering import Stage
from ..compiler.operands import ACTIVE, GRAD, WEIGHT, Ref, Role
from ..storage import memory
from ..storage.slot import Slot
from .passes import Passes
from .tiles import ALIGNED, IDLE, MISALIGNED, Family, TileSet, Tiling

# Fewer elements than this are not worth waking other threads for.
_THREADED_FROM = 2**15
# A tensor stage spends on each tensor about what a pass does on this many elements.
_DECISION_COST = 64
_SELECTIONS_KEPT = 4


class _LateLaunch:
    """A launch that has arguments in memory which is new in every step: a name and an offset."""

    def __init__(self, bind: Callable[..., Any], found: list[Any], late: dict[Ref, Tensor]) -> None:
        self._bind, self._arguments, self._late = bind, found, late
        self._places = [(place, *at) for place, at in enumerate(found) if isinstance(at, tuple)]
        self._launches: list[Launch] = []

    def __call__(self) -> None:
        for place, ref, offset in self._places:
            if (address := self._late[ref].data_ptr() + offset) != self._arguments[place]:
                self._launches, self._arguments[place] = [], address
        self._launches = self._launches or self._bind(self._arguments)
        for launch in self._launches:
            launch()


class _Selection(NamedTuple):
    """The launches of each stage for one set of gradients, and the memory that they use."""

    launches: list[list[Launch]]
    memory: list[Tensor]
    length: int


class CompiledPasses(Passes):
    def __init__(self, slots: Sequence[Slot], vectors: dict[Ref, Tensor], label: str) -> None:
        super().__init__(slots, vectors)
        self._label, kind = label, target.target_of(self.device).kind
        self._tiling = Tiling(slots, kind)
        self._low_bits = ALIGNMENT - 1 if kind == "cuda" else 0
        # Even lengths keep every row of a table aligned.
        self._width = memory.round_up(len(slots), 2)
        addressed = [ref for ref in self.program.dtypes if ref.is_addressed]
        self._rows = {ref: index * self._width for index, ref in enumerate(addressed)}
        self._cells = array("q", bytes(8 * self._width * len(addressed)))
        self._table = self._host_table = torch.frombuffer(self._cells, dtype=torch.int64)
        self._sent = b""
        if self.device.type != "cpu":
            self._table = torch.empty_like(self._host_table, device=self.device)
        self._marks = array("B", bytes(len(slots)))
        self._selections: dict[bytes, _Selection] = {}
        self._late: dict[Ref, Tensor] = {}
        self._allocate_sums()
        self.follow_homes()

    def follow_homes(self) -> None:
        self._odd_state = [False] * len(self.slots)
        for index, slot in enumerate(self.slots):
            for ref, home in slot.homes.items():
                self._cells[self._rows[ref] + index] = home.data_ptr() // home.itemsize
                if ref.unit != "tensor" and home.data_ptr() & self._low_bits:
                    self._odd_state[index] = True

    def tracked_cells(self) -> Iterator[tuple[int, tuple[int, ...]]]:
        """For a `Tracker`, which then does the work of `point_at`."""
        cells, marks = self._cells.buffer_info()[0], self._marks.buffer_info()[0]
        for index, slot in enumerate(self.slots):
            weight, grad = (cells + 8 * (self._rows[ref] + index) for ref in (WEIGHT, GRAD))
            yield (
                slot.ordinal,
                (weight, grad, marks + index, self._low_bits, self._odd_state[index]),
            )

    @property
    def marks(self) -> bytes:
        return self._marks.tobytes()

    def point_at(self, weights: Sequence[Any], grads: Sequence[Any]) -> None:
        cells, weight_row, grad_row = self._cells, self._rows[WEIGHT], self._rows[GRAD]
        for index, (weight, grad) in enumerate(zip(weights, grads, strict=True)):
            if grad is None:
                self._marks[index] = IDLE
                continue
            at, grad_at = weight.data_ptr(), grad.data_ptr()
            cells[weight_row + index] = at // weight.itemsize
            cells[grad_row + index] = grad_at // grad.itemsize
            is_odd = (at | grad_at) & self._low_bits or self._odd_state[index]
            self._marks[index] = MISALIGNED if is_odd else ALIGNED

    def open(self, is_capturing: bool) -> object:
        marks = self.marks
        if is_capturing:
            # A graph gets a table of its own, which nothing rewrites.
            with cuda.outside_capture(self.device):
                table = memory.upload(self._host_table.clone(), torch.int64, self.device)
                self._selection = self._select(marks, table)
            self.launches = self._selection.length
            return self._selection
        if marks not in self._selections:
            if len(self._selections) == _SELECTIONS_KEPT:
                del self._selections[next(iter(self._selections))]
            self._selections[marks] = self._select(marks, self._table)
        self._selection = self._selections[marks]
        self.launches = self._selection.length
        if self._table is not self._host_table and (cells := self._cells.tobytes()) != self._sent:
            self._sent = b""
            memory.overwrite(self._table, self._host_table)
            self._sent = cells
        return None

    def run(self, number: int) -> Tensor | None:
        tensor_sums, column_sums = self._sums[number]
        for ref in column_sums:
            # These are a sixteenth of the weights, so their memory is only borrowed.
            dtype = self.program.dtypes[ref]
            self._late[ref] = torch.empty(self._column_length, dtype=dtype, device=self.device)
        for launch in self._selection.launches[number]:
            launch()
        for ref in column_sums:
            self._add_columns(ref, self._late.pop(ref))
        if not tensor_sums:
            return None
        for ref in tensor_sums:  # the new totals then tend to get the same address
            self._late.pop(ref, None)
        if len(self.slots) == 1:
            totals = self._partials[number].sum(1, keepdim=True)
            totals = totals.expand(-1, self._width).contiguous()
        else:
            partials, offsets = self._partials[number].view(-1), self._offsets[number]
            totals = torch.segment_reduce(partials, "sum", offsets=offsets, unsafe=True)
            totals = totals.view(-1, self._width)
        self._late.update(dict.fromkeys(tensor_sums, totals))
        return totals

    def _allocate_sums(self) -> None:
        tiling, device = self._tiling, self.device
        self._sums = [(s.sums("tensor"), s.sums("column")) for s in self.program.stages]
        self._partials: dict[int, Tensor] = {}
        self._offsets: dict[int, Tensor] = {}
        self._total_offsets: dict[Ref, int] = {}
        places = max(tiling.places, 2)
        firsts = [family.first + at for family in tiling.families for at in family.bounds[:-1]]
        firsts += [places] * (self._width - len(firsts))
        for number, (refs, _) in enumerate(self._sums):
            if refs:
                self._partials[number] = torch.zeros(
                    len(refs), places, dtype=torch.float64, device=device
                )
                offsets = [row * places + first for row in range(len(refs)) for first in firsts]
                offsets.append(len(refs) * places)
                self._offsets[number] = memory.upload(offsets, torch.int64, device)
                self._total_offsets.update({r: 8 * self._width * i for i, r in enumerate(refs)})

        self._column_starts: dict[int, tuple[int, Tensor]] = {}
        self._column_length = 0
        for family in tiling.families if self.program.form.columns else ():
            bounds = memory.upload(family.bounds, torch.int64, device)
            self._column_starts[family.members.start] = self._column_length, bounds
            length = family.bounds[-1] * math.prod(family.row)
            self._column_length += memory.round_up(length, ALIGNMENT)

    def _add_columns(self, ref: Ref, partials: Tensor) -> None:
        for family in self._tiling.families:
            if not (family.bounds[-1] and any(self._marks[index] for index in family.members)):
                continue
            (start, bounds), length = (
                self._column_starts[family.members.start],
                math.prod(family.row),
            )
            own = partials[start : start + family.bounds[-1] * length].view(-1, length)
            totals = self.vectors[ref][family.members.start]
            if len(family.members) == 1:
                torch.sum(own, 0, keepdim=True, out=totals)
            else:
                totals.copy_(torch.segment_reduce(own, "sum", offsets=bounds, unsafe=True))

    def _select(self, marks: bytes, table: Tensor) -> _Selection:
        sets = _tile_sets(self._tiling, self.slots, marks)
        needs = _needs(self.slots, sets)
        loaded = dict(zip(needs, kernels.load(needs, self._label), strict=True))
        binder = _Binder(self, table, marks)
        launches = [
            [each for tiles in sets[stage.scope] for each in binder.bind(number, tiles, loaded)]
            for number, stage in enumerate(self.program.stages)
        ]
        return _Selection(launches, [table, *binder.made.values()], sum(map(len, launches)))


def needs_of(slots: Sequence[Slot]) -> list[Need]:
    """The kernels of a step in which every slot has a gradient that is aligned as its weight."""
    kind = target.target_of(slots[0].device).kind
    marks = bytes(ALIGNED if slot.is_aligned(ALIGNMENT) else MISALIGNED for slot in slots)
    return _needs(slots, _tile_sets(Tiling(slots, kind, sketch=True), slots, marks))


def _tile_sets(tiling: Tiling, slots: Sequence[Slot], marks: bytes) -> dict[str, list[Any]]:
    columns = list(tiling.select_columns(marks)) if slots[0].program.form.columns else []
    return {"tensor": [None], "column": columns, "element": list(tiling.select(marks))}


def _need(stage: Stage, tiles: TileSet | None, device: torch.device) -> Need:
    return Need(source_of(stage, tiles.kind if tiles else TileKind()), device)


def _needs(slots: Sequence[Slot], sets: dict[str, list[Any]]) -> list[Need]:
    stages, device = slots[0].program.stages, slots[0].device
    return list(dict.fromkeys(_need(s, tiles, device) for s in stages for tiles in sets[s.scope]))


class _Binder:
    """Finds the address of each argument of a selection's launches."""

    def __init__(self, passes: CompiledPasses, table: Tensor, marks: bytes) -> None:
        self._passes, self._table, self._marks = passes, table, marks
        self.made: dict[Any, Tensor] = {}

    def bind(self, number: int, tiles: TileSet | None, loaded: dict[Need, Kernel]) -> list[Launch]:
        passes = self._passes
        stage = passes.program.stages[number]
        need = _need(stage, tiles, passes.device)
        kernel, arguments = loaded[need], need.source.arguments
        found = [self._address(number, argument, tiles) for argument in arguments]
        count, shape = (tiles.tiles, tiles.shape) if tiles else (len(passes.slots), (1, 1, 1))
        terms = (passes.vectors[ref] for ref, _ in stage.outputs if ref.unit == "group")
        sizes = need.source.size_values(count, shape, max(map(len, terms), default=1))
        threaded = count * (math.prod(shape) if tiles else _DECISION_COST) >= _THREADED_FROM
        bind = partial(kernel.bind, sizes=sizes, threaded=threaded)
        if any(isinstance(address, tuple) for address in found):
            return [_LateLaunch(bind, found, passes._late)]
        return bind(found)

    def _address(self, number: int, argument: Argument, tiles: Any) -> Any:
        passes, (access, ref, dtype, _) = self._passes, argument
        if access is Access.MEMORY:
            return 0
        if access is Access.ADDRESSES:
            return self._table.data_ptr() + 8 * passes._rows[ref]
        if access is Access.TILES:
            return self._once(id(tiles), lambda: self._upload(tiles.table, torch.int64))
        if access is Access.PARTIALS:
            return self._partials(number, ref, dtype, tiles.family)
        if ref == ACTIVE:
            return self._once(ref, lambda: self._upload(bytes(map(bool, self._marks)), torch.bool))
        if ref.role is Role.SUM and ref.unit == "tensor":
            return ref, passes._total_offsets[ref]
        if ref.role is Role.SUM:
            rows, middle, _ = tiles.shape
            count = tiles.tiles * rows * (middle if ref.unit == "row" else 1)
            return self._once(
                (ref, id(tiles)), lambda: torch.empty(count, dtype=dtype, device=passes.device)
            )
        return passes.vectors[ref].data_ptr()

    def _partials(self, number: int, ref: Ref, dtype: torch.dtype, family: Family) -> Any:
        passes = self._passes
        if ref.unit == "column":
            return ref, passes._column_starts[family.members.start][0] * dtype.itemsize
        row = passes._partials[number][passes._sums[number][0].index(ref)]
        return row.data_ptr() + 8 * family.first

    def _once(self, key: Any, make: Callable[[], Tensor]) -> int:
        if key not in self.made:
            self.made[key] = make()
        return self.made[key].data_ptr()

    def _upload(self, data: bytes, dtype: torch.dtype) -> Tensor:
        host = torch.frombuffer(bytearray(data), dtype=dtype)
        return memory.upload(host, dtype, self._passes.device)
