"""Which kernels a cohort's step launches, and over which tiles. Nothing here allocates."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import fx

from compiled_optim.compiler import noise
from compiled_optim.compiler.lowering import Stage
from compiled_optim.compiler.operands import Operand, Ref, Role, shape_in_tile
from compiled_optim.devices import KINDS
from compiled_optim.kernels import target
from compiled_optim.kernels.loader import KernelSpec
from compiled_optim.kernels.source import operands_of, source_of
from compiled_optim.kernels.tiles import Cut, Loops, Shape, loops_of

from .storage.sharding import is_distributed
from .storage.slot import Slot


class PlannedLaunch(NamedTuple):
    stage: Stage
    kernel: KernelSpec
    # What stands for each of the stage's operands, and each slot's tiles, if it has any.
    refs: list[Ref]
    cuts: tuple[Cut | None, ...]


class LaunchPlan:
    """A tile that holds only some terms of a sum leaves a part. Further launches add those up.

    The last few parts of a sum over a whole tensor are left to the stage that reads it.
    """

    def __init__(self, slots: Sequence[Slot]) -> None:
        self._device, stages = slots[0].device, slots[0].program.stages
        self._kind = KINDS[target.target_of(self._device).kind]
        self._shapes = [slot.folded if slot.numel else None for slot in slots]
        # Ranks exchange whole totals.
        self.is_sharded = is_distributed(slots[0].param)
        self._most_left = 1 if self.is_sharded else self._kind.tilings["tensor_with_sums"].size
        # For each slot, the number of those parts, to which all of its sums are padded.
        self.parts_left = [1] * len(slots)
        # By a sum and its level: how many numbers each slot leaves there. 0 means the total.
        self.parts: dict[Ref, tuple[Operand, list[int]]] = {}

        passes = {s: [*self._pass(s)] for s in stages if s.scope in ("element", "column")}
        shapes = [(1, 1, count) for count in self.parts_left]
        decisions = {s: [*self._launches(s, shapes)] for s in stages if s.scope == "tensor"}
        self.by_stage = [passes.get(stage) or decisions.get(stage, []) for stage in stages]

    def _pass(self, stage: Stage) -> Iterator[PlannedLaunch]:
        launches = [*self._launches(stage, self._shapes)]
        yield from launches
        for total in stage.outputs:
            if total.ref.role is Role.SUM:
                yield from self._add_up(total, launches, total.ref, 0)

    def _add_up(
        self, total: Operand, writers: list[PlannedLaunch], written: Ref, level: int
    ) -> Iterator[PlannedLaunch]:
        """Give the parts that `writers` leave a place, and launch what adds them."""
        ref, is_whole = total.ref, total.ref.unit == "tensor"
        shapes: list[Shape | None] = [None] * len(self._shapes)
        for launch in writers:
            summed = launch.kernel.source.loops.summed
            for index, cut in enumerate(launch.cuts):
                count = math.prod(cut.counts[axis] for axis in summed) if cut else 0
                if is_whole and count > self._most_left:
                    shapes[index] = 1, 1, count
                elif is_whole:
                    self.parts_left[index] = max(self.parts_left[index], count)
                elif count > 1:
                    shapes[index] = count, 1, values_in(ref.unit, self._shapes[index])
        place = ref._replace(name=(*ref.name, level)) if any(shapes) else ref
        for launch in writers:
            launch.refs[launch.refs.index(written)] = place
        if any(shapes):
            self.parts[place] = total, [math.prod(shape) if shape else 0 for shape in shapes]
            stage = _adder(ref.name[0], "tensor" if is_whole else "column", total.dtype)
            adders = [*self._launches(stage, shapes)]
            for launch in adders:
                launch.refs[0] = place
            yield from adders
            yield from self._add_up(total, adders, stage.outputs[0].ref, level + 1)

    def _launches(self, stage: Stage, shapes: Sequence[Shape | None]) -> Iterator[PlannedLaunch]:
        distinct = [shape for shape in dict.fromkeys(shapes) if shape]
        has_middle = any(middle > 1 for _, middle, _ in distinct)
        cuts: dict[Loops, dict[Shape | None, Cut]] = {}
        is_sample = noise.is_sample(stage)
        for shape in distinct:
            loops = loops_of(stage, shape, has_middle, self._kind)
            cuts.setdefault(loops, {})[shape] = _sample_of(shape) if is_sample else loops.cut(shape)
        for loops, own in cuts.items():
            kernel = KernelSpec(source_of(stage, loops), self._device)
            refs = [ref for ref, _ in operands_of(stage)]
            yield PlannedLaunch(stage, kernel, refs, tuple(map(own.get, shapes)))


def needs_of(slots: Sequence[Slot]) -> list[KernelSpec]:
    """The kernels of a step, whichever slots have gradients."""
    return [launch.kernel for stage in LaunchPlan(slots).by_stage for launch in stage]


def values_in(unit: str, shape: Shape | None) -> int:
    return math.prod(shape_in_tile(unit, (1, *shape))) if shape else 0


def _sample_of(shape: Shape) -> Cut:
    """One tile for each run that a fingerprint reads."""
    elements = math.prod(shape)
    return Cut((elements,), (min(elements, noise.RUN),), (noise.sampled_runs(elements),))


@functools.cache
def _adder(kind: str, unit: str, dtype: torch.dtype) -> Stage:
    """The stage that adds parts, which it sees as the elements of a tensor."""
    parts, total = Ref(Role.SUM, (kind, "parts"), "element"), Ref(Role.SUM, (kind, "total"), unit)
    code = "def forward(self, parts):\n    return (parts.double(),)"
    return Stage("element", code, (Operand(parts, dtype),), (Operand(total, dtype),), fx.Graph())
