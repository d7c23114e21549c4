"""The launches of a step for one set of gradients: which kernels, and with which addresses."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..backends import kernels, target
from ..backends.kernels import KernelSpec
from ..backends.launch import Launch
from ..backends.source import ALIGNMENT, Access, Argument, TileKind, source_of
from ..compiler.operands import ACTIVE, Ref, Role, shape_in_tile
from ..storage import memory
from ..storage.slot import Slot
from .partials import Late, Partials
from .tiles import ALIGNED, MISALIGNED, TileSet, Tiling

# Fewer elements than this are not worth waking other threads for.
_THREADED_FROM = 2**15
# A tensor stage spends on each tensor about what a pass does on this many elements.
_DECISION_COST = 64

# A kernel, and its tiles. A tensor stage has none.
Work = tuple[KernelSpec, TileSet | None]


def work_of(slots: Sequence[Slot], tiling: Tiling, statuses: bytes) -> list[list[Work]]:
    """For each stage, one item a launch."""
    program, device = slots[0].program, slots[0].device
    sets: dict[str, Sequence[TileSet | None]] = {
        "tensor": [None],
        "column": list(tiling.select_columns(statuses)) if program.form.columns else [],
        "element": list(tiling.select(statuses)),
        "matrix": [],
    }
    return [
        [(KernelSpec(source_of(s, t.kind if t else TileKind()), device), t) for t in sets[s.scope]]
        for s in program.stages
    ]


def needs_of(slots: Sequence[Slot]) -> list[KernelSpec]:
    """The kernels of a step in which every slot has a gradient that is aligned as its weight."""
    tiling = Tiling(slots, target.target_of(slots[0].device).kind, sketch=True)
    statuses = bytes(ALIGNED if slot.is_aligned(ALIGNMENT) else MISALIGNED for slot in slots)
    return [need for stage in work_of(slots, tiling, statuses) for need, _ in stage]


class Launches:
    """`table` has the rows of the address table. This object holds all that only it uses."""

    def __init__(
        self,
        work: list[list[Work]],
        label: str,
        statuses: bytes,
        table: Mapping[Ref, Tensor],
        vectors: Mapping[Ref, Tensor],
        partials: Partials,
    ) -> None:
        self._statuses, self._table, self._vectors, self._partials = (
            statuses,
            table,
            vectors,
            partials,
        )
        self._own: dict[Any, Tensor] = {}
        needs = [need for stage in work for need, _ in stage]
        self._kernels = dict(zip(needs, kernels.load(needs, label), strict=True))
        self.by_stage = [[each for item in stage for each in self._bind(*item)] for stage in work]
        self.count = sum(map(len, self.by_stage))

    def _bind(self, need: KernelSpec, tiles: TileSet | None) -> list[Launch]:
        arguments = need.source.arguments
        found = [self._address(argument, tiles, need.device) for argument in arguments]
        count, shape = (tiles.tiles, tiles.shape) if tiles else (len(self._statuses), (1, 1, 1))
        by_group = (self._vectors[a.ref] for a in arguments if a.ref and a.ref.unit == "group")
        sizes = need.source.size_values(count, shape, max(map(len, by_group), default=1))
        threaded = count * (math.prod(shape) if tiles else _DECISION_COST) >= _THREADED_FROM
        bind = partial(self._kernels[need].bind, sizes=sizes, threaded=threaded)
        if any(isinstance(address, Late) for address in found):
            return [_LateLaunch(bind, found, self._partials.late)]
        return bind(found)

    def _address(self, argument: Argument, tiles: Any, device: torch.device) -> Any:
        access, ref, dtype, _ = argument

        def own(key: Any, make: Callable[[], Tensor]) -> int:
            if key not in self._own:
                self._own[key] = make()
            return self._own[key].data_ptr()

        def upload(data: bytes) -> Tensor:
            return memory.upload(torch.frombuffer(bytearray(data), dtype=dtype), dtype, device)

        if access is Access.MEMORY:
            return 0
        if access is Access.ADDRESSES:
            return self._table[ref].data_ptr()
        if access is Access.TILES:
            return own(id(tiles), lambda: upload(tiles.table))
        if access is Access.PARTIALS:
            return self._partials.address(ref, tiles.family)
        if ref == ACTIVE:
            return own(ref, lambda: upload(bytes(map(bool, self._statuses))))
        if ref.role is not Role.SUM:
            return self._vectors[ref].data_ptr()
        if ref.unit == "tensor":
            return self._partials.totals_address(ref)
        count = math.prod(shape_in_tile(ref.unit, (tiles.tiles, *tiles.shape)))
        return own((ref, id(tiles)), lambda: torch.empty(count, dtype=dtype, device=device))


class _LateLaunch:
    """A launch that is bound again whenever one of its `Late` arguments has moved."""

    def __init__(self, bind: Callable[..., Any], found: list[Any], late: dict[Ref, Tensor]) -> None:
        self._bind, self._arguments, self._late = bind, found, late
        self._places = [(place, at) for place, at in enumerate(found) if isinstance(at, Late)]
        self._launches: list[Launch] = []

    def __call__(self) -> None:
        for place, (ref, offset) in self._places:
            if (address := self._late[ref].data_ptr() + offset) != self._arguments[place]:
                self._launches, self._arguments[place] = [], address
        self._launches = self._launches or self._bind(self._arguments)
        for launch in self._launches:
            launch()
