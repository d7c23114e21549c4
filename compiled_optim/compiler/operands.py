"""What a stage reads and writes."""

from enum import StrEnum, auto
from typing import Any, NamedTuple

import torch


class Role(StrEnum):
    WEIGHT = auto()
    GRAD = auto()
    STATE = auto()
    # A group's number, a number for the whole optimizer, and one that is kept for the next step.
    HYPER = auto()
    GIVEN = auto()
    CARRIED = auto()
    # Facts about a tensor: whether it has a gradient, its group, its place and a unit's size.
    ACTIVE = auto()
    GROUP = auto()
    ORDINAL = auto()
    SIZE = auto()
    # An element's place in its tensor's memory.
    POSITION = auto()
    # What a coarser stage has computed for a finer one.
    VALUE = auto()
    # A sum over elements, and one over tensors. A stage writes the terms and reads the total.
    SUM = auto()
    SHARED = auto()


class Ref(NamedTuple):
    """`unit` is what shares one value: an "element", "row", "slice", "column", "tensor" or
    "group", or "all" tensors."""

    role: Role
    name: Any = None
    unit: str = "tensor"

    @property
    def is_addressed(self) -> bool:
        """Whether each tensor has it in memory of its own, which a table of addresses finds."""
        return self.role in (Role.WEIGHT, Role.GRAD, Role.STATE) or self.unit == "column"


class Operand(NamedTuple):
    ref: Ref
    dtype: torch.dtype


WEIGHT, GRAD = Ref(Role.WEIGHT, unit="element"), Ref(Role.GRAD, unit="element")
POSITION = Ref(Role.POSITION, unit="element")
ACTIVE, GROUP, ORDINAL = Ref(Role.ACTIVE), Ref(Role.GROUP), Ref(Role.ORDINAL)

# The dimensions of `[tiles, rows, middle, last]` that a sum over each unit removes.
SUMMED_DIMS = {"tensor": (1, 2, 3), "slice": (2, 3), "row": (3,), "column": (1,)}


def given(name: str) -> Ref:
    return Ref(Role.GIVEN, name, "all")
