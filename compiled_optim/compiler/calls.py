"""What a program asks of plain torch functions, which work on whole tensors."""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .operands import Ref
from .setting import Question

# The state that counts a tensor's updates, and so decides when periodic work is due.
CLOCK = "periodic_step"


class MatrixCall(NamedTuple):
    function: Callable[..., Any]
    # Its arguments: scratch, state and numbers, nested as the rule gave them.
    operands: tuple[Any, ...]
    # Where its results go.
    outputs: tuple[Ref, ...]
    # Says from a tensor's count of updates whether it runs. None means always.
    when: Callable[[int], bool] | None
    # The flag of a step that must write nothing.
    skip: Ref | None
    # Whether the weight's first dimension counts matrices that have nothing to do with each other.
    is_stack: bool
    # Whether replicas may each do a part.
    is_shared: bool
    is_between_steps: bool
    # Whether the function holds the rule's `x`, and so may ask about its group.
    reads_group: bool
    # Which operands are keys of noise, and the dtype of its draws.
    noise: dict[Ref, torch.dtype]


class Running(Protocol):
    """Answers for the tensors that a matrix function is working on."""

    def answer(self, question: Question) -> Any: ...

    def hyper(self, name: str) -> Any: ...


running: ContextVar[Running | None] = ContextVar("running", default=None)


def leaves(tree: Any) -> Iterator[Any]:
    """The items of nested lists and tuples, apart from None."""
    if isinstance(tree, list | tuple) and not isinstance(tree, Ref):
        for branch in tree:
            yield from leaves(branch)
    elif tree is not None:
        yield tree


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, Ref) or not isinstance(tree, list | tuple):
        return None if tree is None else function(tree)
    return tuple(map_leaves(function, branch) for branch in tree)


def share_storage(one: Tensor, other: Tensor) -> bool:
    return one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()
