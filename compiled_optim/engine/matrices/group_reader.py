"""Answers what a matrix function asks about its group while it runs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch import cuda
from compiled_optim.compiler.setting import Answers, Question, Setting, is_several
from compiled_optim.engine.storage.hypers import Group, is_zero


class GroupReader:
    def __init__(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
        self._shape, self._dtype, self._device = shape, dtype, device
        self._group: Group = {}
        self._asked: Answers = {}
        # The floats that have been read, on the device, where a graph's replay finds new ones.
        self._cells: dict[tuple[str, int | None], tuple[Tensor, float]] = {}
        # A graph of the user's own gets other cells, which only `sync_graphs` changes.
        self.in_users_graph = False
        self._graph_cells: list[tuple[Tensor, str, int | None]] = []

    def follow(self, group: Group) -> list[Any]:
        """Take the group as it is now, and return what a graph could not follow a change of."""
        self._group = {name: value for name, value in group.items() if name != "params"}
        if not cuda.is_capturing(self._device):
            for key, (cell, sent) in self._cells.items():
                if not isinstance(value := self._entry(*key), Tensor) and value != sent:
                    self._cells[key] = cell.fill_(value), value
        return [self._setting().answer(question) for question in self._asked]

    def sync_graphs(self) -> None:
        for cell, name, item in self._graph_cells:
            cell.fill_(self._entry(name, item))

    def answer(self, question: Question) -> Any:
        self._asked[question] = self._setting().answer(question)
        return self._asked[question]

    def hyper(self, name: str) -> Any:
        if (value := self._group.get(name)) is None:
            raise ValueError(f"a matrix function needs {name}, which the group does not set")
        if is_several(value):
            return tuple(self._number(name, item) for item in range(len(value)))
        return self._number(name, None)

    def _setting(self) -> Setting:
        return Setting(self._group, self._shape, lambda name: not is_zero(self._group[name]))

    def _entry(self, name: str, item: int | None) -> Any:
        return self._group[name] if item is None else self._group[name][item]

    def _number(self, name: str, item: int | None) -> Tensor:
        if isinstance(value := self._entry(name, item), Tensor):
            return value.detach().reshape(()).to(self._device, self._dtype, copy=True)
        if self.in_users_graph:
            self._graph_cells.append((cell := self._new_cell(value), name, item))
            return cell.clone()
        if (name, item) not in self._cells:
            self._cells[name, item] = self._new_cell(value), value
        return self._cells[name, item][0].clone()

    def _new_cell(self, value: float) -> Tensor:
        with cuda.outside_capture(self._device), torch.inference_mode(False):
            return torch.full((), value, dtype=self._dtype, device=self._device)
