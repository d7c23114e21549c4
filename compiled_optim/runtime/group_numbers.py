"""State that is one number for a group or for the optimizer, and so is listed in the groups.

A group's entry is the very cell that a kernel writes, so it is current after a graph's replay.
Whatever a user or a checkpoint puts in its place is copied into that cell.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..compiler.operands import Ref, Role
from ..compiler.states import StateSpec
from ..storage.hypers import Group
from .cohort import Cohort


class Number(NamedTuple):
    name: str
    spec: StateSpec
    # The index of the group whose entry counts.
    group: int
    cell: Tensor


def find_numbers(cohorts: Sequence[Cohort]) -> list[Number]:
    """Every tensor computes its group's numbers. The first one's cohort then runs in every step."""
    found: dict[tuple[str, int], Number] = {}
    for cohort in cohorts:
        for name, spec in cohort.program.numbers.items():
            for index, slot in enumerate(cohort.slots):
                group = slot.group if spec.per == "group" else 0
                if (name, group) not in found:
                    cell = cohort.vectors[Ref(Role.CARRIED, name)][index]
                    found[name, group], cohort.always_runs = Number(name, spec, group, cell), True
    return list(found.values())


def replaced(numbers: Sequence[Number], groups: Sequence[Group]) -> list[Number]:
    return [each for each in numbers if groups[each.group].get(each.name) is not each.cell]


def hand_over(former: Group, names: Iterable[str], groups: Sequence[Group]) -> None:
    """Numbers of the whole optimizer outlive the `former` first group's removal or demotion."""
    for name in names if groups and groups[0] is not former else ():
        if name in former and groups[0].get(name) is None:
            groups[0][name] = former[name]


def adopt(numbers: Sequence[Number], groups: Sequence[Group]) -> None:
    for name, spec, index, cell in numbers:
        value = groups[index].get(name)
        with torch.inference_mode(False), torch.no_grad():
            if isinstance(value, Tensor):
                cell.copy_(value.reshape(()))
            else:
                cell.fill_(spec.initial if value is None else float(value))
        for group in groups if spec.per == "optimizer" else ():
            if name in group:
                group[name] = cell
        groups[index][name] = cell
