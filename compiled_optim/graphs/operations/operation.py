"""One call of an operator, as a recording has seen it."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from compiled_optim._torch import modes

# These make a tensor and write nothing into it.
ALLOCATORS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


@dataclass(slots=True)
class Operation:
    op: Any
    facts: modes.Facts
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[Tensor]
    # Whether it is a part of an optimizer's update.
    in_optimizer: bool
    results: list[Tensor] = field(default_factory=list)
    written: list[Tensor] = field(default_factory=list)
