"""Answers what a matrix function asks about its group while it runs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from compiled_optim.compiler.setting import Answers, Question, Setting, is_several
from compiled_optim.engine.groups import Group, float_or_tensor, is_zero, options_of

# `Hyperparameters.scalar`, whose tensors a graph's replays find up to date.
GetScalar = Callable[..., Tensor]


class GroupReader:
    def __init__(
        self, index: int, shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> None:
        """For tensors of this shape in the group with this index."""
        self._index = index
        self._shape = shape
        self._dtype = dtype
        self._device = device
        self._asked: Answers = {}
        self._group: Group = {}

    def open(self, groups: Sequence[Group], get_scalar: GetScalar) -> None:
        """Answer from the group as it is now."""
        self._group = options_of(groups[self._index])
        self._get_scalar = get_scalar

    def answers_for(self, groups: Sequence[Group]) -> list[Any]:
        """To all questions so far. A graph could not follow a change of these."""
        setting = self._setting(groups[self._index])
        return [setting.answer(question) for question in self._asked]

    def answer(self, question: Question) -> Any:
        self._asked[question] = self._setting(self._group).answer(question)
        return self._asked[question]

    def hyper(self, name: str) -> Any:
        if (value := self._group.get(name)) is None:
            raise ValueError(f"a matrix function needs {name}, which the group does not set")
        if is_several(value):
            return tuple(self._number(name, item) for item in range(len(value)))
        return self._number(name, None)

    def _setting(self, group: Group) -> Setting:
        return Setting(group, self._shape, lambda name: not is_zero(group[name]))

    def _number(self, name: str, item: int | None) -> Tensor:
        if isinstance(value := _entry(self._group, name, item), Tensor):
            return value.detach().reshape(()).to(self._device, self._dtype, copy=True)
        read = partial(_read_number, self._index, name, item)
        key = self._index, name, item
        return self._get_scalar(
            key, read, float_or_tensor(value), self._dtype, self._device
        ).clone()


def _entry(group: Group, name: str, item: int | None) -> Any:
    value = group.get(name)
    return value if item is None or value is None else value[item]


def _read_number(
    index: int, name: str, item: int | None, groups: Sequence[Group]
) -> float | Tensor | None:
    return float_or_tensor(_entry(groups[index], name, item))
