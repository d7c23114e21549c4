"""Writes the function that torch.compile gets: a stage, between loads and stores by address.

A launch covers `tiles` runs of `[rows, middle, last]` elements. A row of the tile table says
whose they are, at which of its elements they start, the place of their partial sums, and at which
of its rows they start. The tensor's own address, in elements, comes from a row of the address
table. Memory is one vector that starts at address 0.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any, NamedTuple

import torch

from ..compiler.lowering import Stage
from ..compiler.operands import (
    GROUP,
    POSITION,
    SUMMED_DIMS,
    WITHIN_TILE,
    Operand,
    Ref,
    Role,
    shape_in_tile,
)

TILE_FIELDS = 4
# An aligned kernel counts on addresses that are multiples of this many bytes, and on rows that are
# multiples of this many elements.
ALIGNMENT = 16
# The elements of a flat tile, and the most rows of any other. Only sums of these are taken in
# float32, which Inductor trusts up to 4,096 terms. A row may be of any length, so it uses float64.
FLAT_TILE, ROW_TILE = 1024, 4096
# Inductor tunes for the first sizes that it sees. They all differ, which tells them apart.
_TYPICAL = dict(tiles=4099, rows=16, middle=3, last=768, row_pitch=2304, middle_pitch=769, groups=2)
_LARGEST = 2**31


class Access(StrEnum):
    MEMORY = auto()
    ADDRESSES = auto()
    TILES = auto()
    # Memory that all tensors share, and that in which each tile leaves its part of a sum.
    BUFFER = auto()
    PARTIALS = auto()


class Argument(NamedTuple):
    access: Access
    ref: Any
    dtype: torch.dtype
    is_written: bool = False


class TileKind(NamedTuple):
    """What a kernel may assume of its tiles. A size of None can be anything."""

    rows: int | None = 1
    middle: int | None = 1
    last: int | None = 1
    aligned: bool = False
    # Rows of a few elements, for which a CPU's masked vectors are slower than scalar code.
    short: bool = False


@dataclass(frozen=True)
class Source:
    """Rules that generate the same text share a kernel."""

    text: str
    arguments: tuple[Argument, ...]
    kind: TileKind
    # The typical and the largest value of each size that a launch passes.
    sizes: dict[str, tuple[int, int]] = field(hash=False)
    # On CUDA, the length of a thread block along each of Inductor's axes.
    blocks: dict[str, int] = field(hash=False)

    def function(self, load: Callable[..., Any], store: Callable[..., Any]) -> Callable[..., None]:
        return define(self.text, "kernel", load=load, store=store)

    def size_values(self, tiles: int, shape: tuple[int, int, int], groups: int) -> dict[str, int]:
        rows, middle, last = shape
        last //= ALIGNMENT if self.kind.aligned else 1
        values = (tiles, rows, middle, last, middle * last, last, groups)
        return dict(zip(_TYPICAL, values, strict=True))


def define(text: str, name: str, **names: Any) -> Any:
    """Run generated code, and return what it calls `name`."""
    namespace = {"torch": torch, "math": math, "inf": math.inf, "nan": math.nan, **names}
    exec(text, namespace)
    return namespace[name]


@functools.cache
def source_of(stage: Stage, kind: TileKind) -> Source:
    return _Writer(stage, kind).finish()


class _Writer:
    def __init__(self, stage: Stage, kind: TileKind) -> None:
        self._stage, self._kind = stage, kind
        self._arguments: dict[Argument, str] = {}
        self._sizes: dict[str, tuple[int, int]] = {}
        self._is_flat = kind.rows == 1 and stage.scope == "element"

    def finish(self) -> Source:
        stage = self._stage
        if stage.scope == "tensor":
            read, write = self._read_per_tensor, self._write_per_tensor
        else:
            read, write = self._read_tiles, self._write_tiles
        lines = [f"results = forward(None, {', '.join(map(read, stage.inputs))})"]
        lines += [write(operand, f"results[{i}]") for i, operand in enumerate(stage.outputs)]
        header = f"def kernel({', '.join([*self._arguments.values(), *self._sizes])}):"
        text = stage.code + "\n" + "\n    ".join([header, *lines])
        return Source(text, tuple(self._arguments), self._kind, self._sizes, self._blocks())

    def _blocks(self) -> dict[str, int]:
        stage, kind = self._stage, self._kind
        if stage.scope == "tensor" or kind == TileKind():
            is_sum = any(ref.role is Role.SHARED for ref, _ in stage.outputs)
            return {"XBLOCK": 1 if is_sum else 128, "R0_BLOCK": 512}
        if stage.sums("tensor"):
            return {"XBLOCK": 1, "R0_BLOCK": FLAT_TILE}
        if stage.sums("column") or stage.sums("matrix_column"):
            return {"XBLOCK": 256, "R0_BLOCK": 4}
        if stage.sums("row") or stage.sums("slice"):
            return {"XBLOCK": 8, "R0_BLOCK": 128 if kind.aligned else 16}
        if self._is_flat:
            return {"XBLOCK": FLAT_TILE, "YBLOCK": 1}
        return {"XBLOCK": 128 if kind.aligned else 256, "YBLOCK": 8}

    def _read_per_tensor(self, operand: Operand) -> str:
        ref, shape = operand.ref, f"[{self._size('tiles')}]"
        if ref.role is Role.STATE:
            return f"load({self._cell(operand)}, {shape})"
        buffer = self._argument(Access.BUFFER, *operand)
        if ref.unit == "group":
            return f"load({buffer}, {self._groups()}, 1, 0, [0], {shape})"
        return f"load({buffer}, None, 1, 0, [{int(ref.unit == 'tensor')}], {shape})"

    def _write_per_tensor(self, operand: Operand, value: str) -> str:
        ref, dtype = operand
        if ref.role is Role.STATE:
            return f"store({self._cell(operand, is_written=True)}, {value}.to({dtype}))"
        if ref.unit == "group":
            # In a fixed order: `index_add` would use atomics.
            groups = f"torch.arange({self._size('groups')}, device={value}.device).unsqueeze(1)"
            value = f"torch.where({self._groups()} == {groups}, {value}, 0.0).sum(1)"
        elif ref.unit == "all":
            value = f"{value}.sum(0, keepdim=True)"
        buffer = self._argument(Access.BUFFER, ref, dtype, True)
        return f"store({buffer}, None, 1, 0, [1], {value}.to({dtype}))"

    def _groups(self) -> str:
        return self._read_per_tensor(Operand(GROUP, torch.int64))

    def _cell(self, operand: Operand, is_written: bool = False) -> str:
        table = self._argument(Access.ADDRESSES, operand.ref, torch.int64)
        address = f"load({table}, None, 1, 0, [1], [{self._size('tiles')}])"
        return f"{self._memory(operand, is_written)}, {address}, 1, 0, [0]"

    def _read_tiles(self, operand: Operand) -> str:
        ref = operand.ref
        shape = self._shape(ref.unit)
        if ref == POSITION:
            count = " * ".join(self._dims()[1:])
            start = f"{self._tile_field(1)}.view(-1, 1)"
            within = f"torch.arange({count}, dtype=torch.int32, device={self._tiles()}.device)"
            return f"({start}.int() + {within}).view({shape})"
        if ref.is_addressed:
            return f"load({self._addressed(operand)}, {shape})"
        buffer = self._argument(Access.BUFFER, *operand)
        if ref.unit == "tensor":
            return f"load({buffer}, {self._tile_field(0)}, 1, 0, [0, 0, 0, 0], {shape})"
        return f"load({buffer}, None, 1, 0, {self._strides(ref.unit)}, {shape})"

    def _write_tiles(self, operand: Operand, value: str) -> str:
        ref, dtype = operand
        if ref.role is not Role.SUM:
            value = f"{value}.expand({self._shape(ref.unit)}).to({dtype})"
            return f"store({self._addressed(operand, is_written=True)}, {value})"
        if self._stage.is_max:
            value += ".amax"
        else:
            value += ".sum" if self._is_flat or ref.unit == "column" else ".double().sum"
        value += f"({SUMMED_DIMS[ref.unit]}, keepdim=True).to({dtype})"
        if ref.unit in WITHIN_TILE:
            buffer = self._argument(Access.BUFFER, ref, dtype, True)
            return f"store({buffer}, None, 1, 0, {self._strides(ref.unit)}, {value})"
        partials, place = self._argument(Access.PARTIALS, ref, dtype, True), self._tile_field(2)
        if ref.unit == "tensor":
            return f"store({partials}, {place}, 1, 0, [0, 0, 0, 0], {value})"
        _, _, middle, last = self._dims()
        granule = ALIGNMENT if self._kind.aligned else 1
        place = f"{place} * ({middle} * {self._size('last')})"
        return f"store({partials}, {place}, {granule}, 0, [0, 0, {last}, 1], {value})"

    def _addressed(self, operand: Operand, is_written: bool = False) -> str:
        table = self._argument(Access.ADDRESSES, operand.ref, torch.int64)
        first = f"load({table}, {self._tile_field(0)}, 1, 0, [0], [{self._size('tiles')}])"
        if (unit := operand.ref.unit) in WITHIN_TILE:
            _, _, middle, last = shape_in_tile(unit, self._dims())
            first = f"{first} + {self._tile_field(3)} * ({middle} * {last})"
            return (
                f"{self._memory(operand, is_written)}, {first}, 1, 0, {self._strides(unit, False)}"
            )
        if unit == "element":
            first = f"({first} + {self._tile_field(1)})"
        granule = ALIGNMENT // operand.dtype.itemsize if self._kind.aligned else 1
        if granule > 1:
            first += f" >> {granule.bit_length() - 1}"
        # The pitches are products of sizes. Not knowing that, Inductor gives every operand the
        # same loops, and so can fuse them all.
        kind = self._kind
        row = "0" if kind.rows == 1 or unit == "column" else self._length("row_pitch")
        middle = "0" if kind.middle == 1 else self._length("middle_pitch")
        return (
            f"{self._memory(operand, is_written)}, {first}, {granule}, 0, [0, {row}, {middle}, 1]"
        )

    def _memory(self, operand: Operand, is_written: bool) -> str:
        return self._argument(Access.MEMORY, operand.ref, operand.dtype, is_written)

    def _tiles(self) -> str:
        return self._argument(Access.TILES, None, torch.int64)

    def _tile_field(self, index: int) -> str:
        return f"load({self._tiles()}, None, 1, {index}, [{TILE_FIELDS}], [{self._size('tiles')}])"

    def _dims(self) -> list[str]:
        rows, middle, last, *_ = self._kind
        return [
            self._size("tiles"),
            str(rows or self._size("rows")),
            str(middle or self._size("middle")),
            str(last or self._length("last")),
        ]

    def _shape(self, unit: str) -> str:
        return f"[{', '.join(map(str, shape_in_tile(unit, self._dims())))}]"

    def _strides(self, unit: str, are_tiles_adjacent: bool = True) -> str:
        """Those of dense values, one for each unit."""
        _, rows, middle, last = shape_in_tile(unit, self._dims())
        first = f"{rows} * {middle} * {last}" if are_tiles_adjacent else 0
        return f"[{first}, {middle} * {last}, {int(unit == 'row')}, {int(last != 1)}]"

    def _length(self, name: str) -> str:
        return f"{self._size(name)} * {ALIGNMENT}" if self._kind.aligned else self._size(name)

    def _size(self, name: str) -> str:
        limits = {"rows": ROW_TILE, "last": FLAT_TILE if self._is_flat else _LARGEST}
        self._sizes[name] = (_TYPICAL[name], limits.get(name, _LARGEST))
        return f"{name}.shape[0]"

    def _argument(
        self, access: Access, ref: Ref | None, dtype: torch.dtype, is_written: bool = False
    ) -> str:
        argument = Argument(access, ref, dtype, is_written)
        return self._arguments.setdefault(argument, f"{access}{len(self._arguments)}")
