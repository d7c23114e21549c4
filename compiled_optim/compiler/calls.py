"""What a program asks of plain torch functions, which work on whole matrices."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class MatrixCall(NamedTuple):
    function: Callable[[Tensor], Tensor]
    # Whether the weight's first dimension counts matrices that have nothing to do with each other.
    is_stack: bool
