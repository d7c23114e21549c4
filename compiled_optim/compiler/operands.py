"""What a stage reads and writes."""

from collections.abc import Sequence
from enum import StrEnum, auto
from typing import Any, NamedTuple

import torch

from .states import BLOCK


class Role(StrEnum):
    WEIGHT = auto()
    GRAD = auto()
    STATE = auto()
    # A group's number, a number for the whole optimizer, and one that is kept for the next step.
    HYPER = auto()
    STEP_INPUT = auto()
    NEXT_INPUT = auto()
    # Facts about a tensor: whether it has a gradient, its group, its place and a unit's size.
    ACTIVE = auto()
    GROUP = auto()
    PARAM_INDEX = auto()
    SIZE = auto()
    # Which of a tensor's shards this rank holds. Replicas have the same number.
    SHARD = auto()
    # An element's place in its tensor's memory.
    POSITION = auto()
    # What a coarser stage has computed for a finer one.
    VALUE = auto()
    # Over elements, and over tensors. A stage writes the terms, and a later one reads the total.
    SUM = auto()
    SHARED = auto()
    # Scratch that a pass fills, and a matrix function then rewrites.
    MATRIX = auto()


class Ref(NamedTuple):
    """`unit` is what shares one value: an "element", "row", "slice", "column", "matrix_column",
    "block", "tensor" or "group", or "all" tensors."""

    role: Role
    name: Any = None
    unit: str = "tensor"

    @property
    def is_addressed(self) -> bool:
        """Whether each tensor has it in memory of its own, which a table of addresses finds."""
        roles = (Role.WEIGHT, Role.GRAD, Role.STATE, Role.MATRIX)
        return self.role in roles or self.unit == "column"

    @property
    def is_max(self) -> bool:
        """Whether what is called a sum is a maximum. A sum's name starts with its kind."""
        return self.role is Role.SUM and self.name[0] == "max"


class Operand(NamedTuple):
    ref: Ref
    dtype: torch.dtype


WEIGHT, GRAD = Ref(Role.WEIGHT, unit="element"), Ref(Role.GRAD, unit="element")
POSITION = Ref(Role.POSITION, unit="element")
ACTIVE, GROUP, PARAM_INDEX = Ref(Role.ACTIVE), Ref(Role.GROUP), Ref(Role.PARAM_INDEX)
SHARD = Ref(Role.SHARD)

# The dimensions of `[tiles, rows, middle, last]` that a sum over each unit removes.
SUMMED_DIMS = dict(tensor=(1, 2, 3), slice=(2, 3), row=(3,), column=(1,), matrix_column=(2,))
SUMMED_DIMS["block"] = SUMMED_DIMS["row"]
# The units that never span two tiles.
WITHIN_TILE = ("slice", "row", "matrix_column")


def shape_in_tile(unit: str, shape: Sequence[Any]) -> list[Any]:
    """The shape of a value for each `unit` of `[tiles, rows, middle, last]`."""
    if unit == "block":
        return [*shape[:-1], -(-shape[-1] // BLOCK)]
    return [1 if dim in SUMMED_DIMS.get(unit, ()) else size for dim, size in enumerate(shape)]


def hyper_ref(name: str, item: int | None = None) -> Ref:
    return Ref(Role.HYPER, (name, item), "group")


def step_input_ref(name: str) -> Ref:
    return Ref(Role.STEP_INPUT, name, "all")
