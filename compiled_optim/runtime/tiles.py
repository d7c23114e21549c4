"""Cuts a cohort's tensors into tiles, and sorts those into as few launches as there are shapes."""

import math
from array import array
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from ..backends.source import ALIGNMENT, FLAT_TILE, ROW_TILE, TILE_FIELDS, TileKind
from ..storage.memory import round_up
from ..storage.slot import Slot

IDLE, ALIGNED, MISALIGNED = range(3)
# What is left of a tensor after its whole tiles goes to the next width. One CPU kernel serves
# them all, while a GPU wants a fixed width, and has threads to spare for single elements.
_FLAT_WIDTHS = {"cpu": (FLAT_TILE, 16, 1), "cuda": (FLAT_TILE, 1)}
_COLUMN_TILE_ROWS = 16
_SHORT_ROW = 6

Shape = tuple[int, int, int]


class Family(NamedTuple):
    """Neighbouring slots whose rows are equally long. Their tiles' places count from `first`."""

    members: range
    row: tuple[int, int]
    first: int
    # The first place of each member, and then the end.
    bounds: list[int]
    # For each shape of tile, each member's rows of the tile table.
    tables: dict[Shape, list[bytes]]


class TileSet(NamedTuple):
    """The tiles of one launch."""

    family: Family
    kind: TileKind
    shape: Shape
    table: bytes

    @property
    def tiles(self) -> int:
        return len(self.table) // (8 * TILE_FIELDS)


class Tiling:
    def __init__(self, slots: Sequence[Slot], target: str, sketch: bool = False) -> None:
        """A `sketch` has at most one tile of each shape for a tensor, which shows its kernels."""
        self._sketch = sketch
        self._slots, self._target, self._form = slots, target, slots[0].program.form
        self.families: list[Family] = []
        self.places = 0
        rows = [(1, 1) if self._form.flat else slot.folded[1:] for slot in slots]
        for row, run in groupby(range(len(slots)), rows.__getitem__):
            indices = list(run)
            self.families.append(self._cut(range(indices[0], indices[-1] + 1), row))
            # An even count keeps the next family's sums aligned.
            self.places += round_up(self.families[-1].bounds[-1], 2)

    def select(self, statuses: bytes) -> Iterator[TileSet]:
        """The tiles of the slots that are not idle."""
        for family in self.families:
            own = statuses[family.members.start : family.members.stop]
            for shape, tables in family.tables.items():
                by_kind: dict[TileKind, list[bytes]] = {}
                for status in sorted({*own} - {IDLE}):
                    chosen = [table for table, m in zip(tables, own, strict=True) if m == status]
                    by_kind.setdefault(self._kind(shape, status == ALIGNED), []).extend(chosen)
                for kind, parts in by_kind.items():
                    if table := b"".join(parts):
                        yield TileSet(family, kind, shape, table)

    def select_columns(self, statuses: bytes) -> Iterator[TileSet]:
        """One tile for each tensor's row of column values."""
        for family in self.families:
            chosen = [i for i in family.members if statuses[i] and self._slots[i].numel]
            if table := array("q", [cell for i in chosen for cell in (i, 0, 0, 0)]).tobytes():
                kind = TileKind(1, None if self._form.middle else 1, None)
                yield TileSet(family, kind, (1, *family.row), table)

    def _kind(self, shape: Shape, is_aligned: bool) -> TileKind:
        on_gpu = self._target == "cuda"
        aligned = on_gpu and is_aligned and shape[2] % ALIGNMENT == 0
        if self._form.flat:
            return TileKind(1, 1, shape[2] if on_gpu else None, aligned)
        has_rows = "row" in self._form.units or self._form.stacked
        short = not on_gpu and has_rows and shape[2] < _SHORT_ROW
        return TileKind(None, None if self._form.middle else 1, None, aligned, short)

    def _shapes(self, row: tuple[int, int]) -> list[Shape]:
        if self._form.flat:
            return [(1, 1, width) for width in _FLAT_WIDTHS[self._target]]
        if not (length := math.prod(row)):
            return []
        rows = max(ROW_TILE // length, _COLUMN_TILE_ROWS if self._form.columns else 1)
        return [(count, *row) for count in dict.fromkeys((rows, min(rows, _COLUMN_TILE_ROWS), 1))]

    def _cut(self, members: range, row: tuple[int, int]) -> Family:
        family = Family(members, row, self.places, [0], {shape: [] for shape in self._shapes(row)})
        place = 0
        for index in members:
            start = 0
            for shape, tables in family.tables.items():
                size = math.prod(shape)
                count = (self._slots[index].numel - start) // size
                table = array("q", (index, 0, 0, 0)) * (min(count, 1) if self._sketch else count)
                if count and not self._sketch:
                    table[1::TILE_FIELDS] = array("q", range(start, start + count * size, size))
                    table[2::TILE_FIELDS] = array("q", range(place, place + count))
                    if not self._form.flat:
                        first, rows = start // math.prod(row), shape[0]
                        table[3::TILE_FIELDS] = array("q", range(first, first + count * rows, rows))
                tables.append(table.tobytes())
                start, place = start + count * size, place + count
            family.bounds.append(place)
        return family
