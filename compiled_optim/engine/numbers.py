"""Numbers that one step leaves for the next, and that belong to no parameter.

Kernels write them into cells of the plan. Those that a rule keeps as state are also listed in the
groups, and whatever a user or a checkpoint puts there is copied into the cell.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compiled_optim._torch import cuda, private
from compiled_optim.compiler.operands import Role
from compiled_optim.compiler.states import StateSpec
from compiled_optim.devices import kind_of, widest_dtype

from .cohort import Cohort
from .storage.hypers import Group


class Cell(NamedTuple):
    name: str
    spec: StateSpec
    # The index of the group whose entry counts.
    group: int
    tensor: Tensor


class Numbers:
    def __init__(self) -> None:
        # Those that no group lists, by name.
        self.carried: dict[str, Tensor] = {}
        self.is_count: dict[str, bool] = {}
        self.cells: list[Cell] = []
        # Groups list copies, which a log may keep. But nothing runs after the replay of a user's
        # own graph, so then they list the cells' memory, and get it copied before the next step.
        self.are_live = False
        self._listed: list[tuple[Any, int]] = []
        self._lists_memory = False
        self._first_group, self._first_values = 0, dict[str, Any]()

    def carry(self, name: str) -> Tensor:
        if name not in self.carried:
            with torch.inference_mode(False):
                self.carried[name] = torch.zeros((), dtype=torch.float64, device="cpu")
        return self.carried[name]

    def attach(self, cohorts: Sequence[Cohort], groups: Sequence[Group]) -> dict[str, list[Any]]:
        """Move into a new plan. Return the listed numbers' cells, by name and then by group.

        Every tensor computes its group's numbers. The first one's cohort then runs in every step.
        """
        cells: dict[tuple[str, int | None], Cell] = {}
        unlisted: dict[str, Tensor] = {}
        for cohort in cohorts:
            for ref in cohort.program.refs(Role.CARRIED):
                name, vector, count = ref.name, cohort.vectors[ref], len(cells) + len(unlisted)
                if (spec := cohort.program.numbers.get(name)) is None:
                    unlisted.setdefault(name, vector[0])
                for place, slot in enumerate(cohort.slots) if spec else ():
                    group = slot.group if spec and spec.per == "group" else None
                    if spec and (name, group) not in cells:
                        cells[name, group] = Cell(name, spec, group or 0, vector[place])
                cohort.always_runs |= len(cells) + len(unlisted) > count
        for name in {*self.carried, *unlisted} if cohorts else ():
            device, old = cohorts[0].device, self.carry(name)
            is_upload = old.is_cpu and kind_of(device).pins_memory
            new = old.to(widest_dtype(device)).to(device, non_blocking=is_upload)
            self.carried[name] = unlisted[name].copy_(new) if name in unlisted else new
        self.cells, self._listed = [*cells.values()], [(object(), 0)] * len(cells)
        self.are_live = self._lists_memory = False
        self.is_count.update({cell.name: cell.spec.is_count for cell in self.cells})
        by_name: dict[str, list[Any]] = {}
        for (name, group), cell in cells.items():
            own = by_name.setdefault(name, [cell.tensor if group is None else None] * len(groups))
            own[cell.group] = cell.tensor
            if group is None:
                self._first_values.setdefault(name, None)
        return by_name

    def follow_first_group(self, groups: Sequence[Group]) -> None:
        """Numbers of the whole optimizer outlive the first group's removal or demotion."""
        for name, value in self._first_values.items() if groups else ():
            if id(groups[0]) != self._first_group and groups[0].get(name) is None:
                groups[0][name] = value
            self._first_values[name] = groups[0].get(name)
        self._first_group = id(groups[0]) if groups else 0

    def take_edits(self, groups: Sequence[Group]) -> None:
        """Before a step, copy in what has been replaced or written in place."""
        is_capturing, edits = cuda.is_any_capturing(), list[tuple[Tensor, Any]]()
        for cell, (listed, version) in zip(self.cells, self._listed, strict=True):
            value: Any = groups[cell.group].get(cell.name)
            if value is not listed or private.version_of(listed) != version:
                cuda.refuse_capture(f"a group's {cell.name!r} has been changed")
                edits.append((cell.tensor, cell.spec.initial if value is None else value))
        if edits or (self._lists_memory and not is_capturing):
            with torch.inference_mode(False), torch.no_grad():
                for listed, _ in self._listed if self._lists_memory else ():
                    listed.data = listed.clone()
                self._lists_memory = False
                for tensor, value in edits:
                    is_tensor = isinstance(value, Tensor)
                    tensor.copy_(value.reshape(())) if is_tensor else tensor.fill_(float(value))
            self.list_in(groups)

    def list_in(self, groups: Sequence[Group]) -> None:
        """Put the cells' present values into the groups."""
        if self._lists_memory:
            return
        tensors = [cell.tensor for cell in self.cells]
        with torch.inference_mode(False):
            values = [t.data for t in tensors] if self.are_live else private.clone_each(tensors)
        for (name, spec, index, _), value in zip(self.cells, values, strict=True):
            groups[index][name] = value
            for group in groups if spec.per == "optimizer" else ():
                if name in group:
                    group[name] = value
        self._listed = [(value, private.version_of(value)) for value in values]
        self._lists_memory = self.are_live
        self.follow_first_group(groups)
