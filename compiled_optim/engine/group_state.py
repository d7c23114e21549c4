"""State that a rule keeps in the groups: single numbers that belong to no parameter.

Kernels keep each in a cell on the device. After a step the groups get copies, which a log may keep.
Whatever a user or a checkpoint puts in their place goes into the cell before the next step.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compiled_optim._torch import private
from compiled_optim.compiler.operands import Role
from compiled_optim.compiler.states import StateSpec

from .cohort import Cohort
from .groups import Group


class Cell(NamedTuple):
    name: str
    spec: StateSpec
    # The index of the group whose entry counts. For the whole optimizer that is the first.
    group: int
    tensor: Tensor


class GroupKeys:
    """Which keys of the groups have been a rule's state. This outlives plans."""

    def __init__(self) -> None:
        self.specs: dict[str, StateSpec] = {}
        self._first_group_id = 0
        # The last values of the numbers that belong to the whole optimizer.
        self._first_values: dict[str, Any] = {}

    def add(self, cells: Sequence[Cell]) -> None:
        for cell in cells:
            self.specs[cell.name] = cell.spec
            if cell.spec.per != "group":
                self._first_values.setdefault(cell.name, None)

    def follow_first_group(self, groups: Sequence[Group]) -> None:
        """Numbers of the whole optimizer outlive the first group's removal or demotion."""
        if not groups:
            self._first_group_id = 0
            return
        first = groups[0]
        for name, value in self._first_values.items():
            if id(first) != self._first_group_id and first.get(name) is None:
                first[name] = value
            self._first_values[name] = first.get(name)
        self._first_group_id = id(first)


class GroupState:
    """The cells of one plan."""

    def __init__(self, cells: Sequence[Cell], group_count: int, keys: GroupKeys) -> None:
        self.cells = cells
        # The cell that each group reads, by name.
        self.by_name: dict[str, list[Tensor | None]] = {}
        for cell in self.cells:
            for_all = None if cell.spec.per == "group" else cell.tensor
            self.by_name.setdefault(cell.name, [for_all] * group_count)[cell.group] = cell.tensor

        self._keys = keys
        keys.add(self.cells)
        # Nothing of ours runs after a replay of the user's own graph. So once there is one, the
        # groups get aliases of the cells, which turn into copies before the next step.
        self.has_user_graph = False
        self._aliases: list[Tensor] = []

    @property
    def is_aliased(self) -> bool:
        return bool(self._aliases)

    def note_user_graph(self) -> None:
        self.has_user_graph = True

    def take_edits(self, edits: Sequence[tuple[Cell, Any]]) -> None:
        """Write new values into cells. None stands for the initial one."""
        with torch.inference_mode(False), torch.no_grad():
            for alias in self._aliases:
                alias.data = alias.clone()
            self._aliases = []
            for cell, value in edits:
                if isinstance(value, Tensor):
                    cell.tensor.copy_(value.reshape(()))
                else:
                    cell.tensor.fill_(float(cell.spec.initial if value is None else value))

    def publish(self, groups: Sequence[Group]) -> Sequence[Tensor] | None:
        """Put the cells' values into the groups and return them, unless those have aliases."""
        if self._aliases:
            return None
        tensors = [cell.tensor for cell in self.cells]
        with torch.inference_mode(False):
            if self.has_user_graph:
                values = self._aliases = [tensor.data for tensor in tensors]
            else:
                values = list(private.clone_each(tensors))
        for cell, value in zip(self.cells, values, strict=True):
            groups[cell.group][cell.name] = value
            if cell.spec.per == "optimizer":
                for group in groups:
                    if cell.name in group:
                        group[cell.name] = value
        self._keys.follow_first_group(groups)
        return values


def find_cells(cohorts: Sequence[Cohort]) -> tuple[list[Cell], set[Cohort]]:
    """The cells, and the cohorts that must run in every step to keep them current.

    Every tensor computes its group's numbers, and the first one's result counts.
    """
    cells: dict[tuple[str, int], Cell] = {}
    writers = set()
    for cohort in cohorts:
        for ref in cohort.program.refs(Role.NEXT_INPUT):
            if (spec := cohort.program.numbers.get(ref.name)) is None:
                continue
            for place, slot in enumerate(cohort.slots):
                group = slot.group if spec.per == "group" else 0
                if (ref.name, group) not in cells:
                    cells[ref.name, group] = Cell(ref.name, spec, group, cohort.vectors[ref][place])
                    writers.add(cohort)
    return list(cells.values()), writers
