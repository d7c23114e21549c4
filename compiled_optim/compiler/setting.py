"""All that a rule may branch on, as questions whose answers say when a program still holds."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

Question = tuple[Any, ...]
Answers = dict[Question, Any]


class Setting(NamedTuple):
    group: Mapping[str, Any]
    shape: Sequence[int]
    nonzero: Callable[[str], bool]
    is_channels_last: bool = False

    def answer(self, question: Question) -> Any:
        match question:
            case ("has", name):
                return self.group.get(name) is not None
            case ("option", name, default):
                value = self.group.get(name, default)
                if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
                    value = value.tolist()
                return tuple(value) if isinstance(value, list) else value
            case ("items", name):
                value = self.group.get(name, 0)
                return tuple(item is not None for item in value) if is_several(value) else None
            case ("shape", "whole"):
                return tuple(self.shape)
            case ("shape", "channels last"):
                return self.is_channels_last
            case ("shape", "ndim"):
                return len(self.shape)
            case ("shape", "at least", start, stop, count):
                return math.prod(self.shape[start:stop]) >= count
            case ("shape", "is one", dim):
                return len(self.shape) >= -dim and self.shape[dim] == 1
        return self.nonzero(question[1])


def is_several(value: Any) -> bool:
    """Whether a group's entry is a sequence of numbers, such as a tuple or a NumPy array."""
    if type(value) is float:  # asked of every number, at every step under a scheduler
        return False
    return isinstance(value, Sequence) or (
        not isinstance(value, Tensor) and getattr(value, "size", 1) > 1
    )
