"""What an optimizer tells the engine: once, and at every step."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from torch import Tensor

from compiled_optim.compiler.operands import WEIGHT, Ref
from compiled_optim.compiler.program import GradientTransform, Programs

from .groups import Group, params_in
from .storage.state import State

# Sparse gradients are refused, made dense, or need only their "rows" since the others stay put.
SparseSupport = Literal["refused", "dense", "rows"]


class Algorithm(NamedTuple):
    """None of these may refer to the optimizer, which could then not be freed at once."""

    name: str
    programs: Programs
    check_group: Callable[[Group], None]
    sparse_support: Callable[[Group], SparseSupport]
    allow_complex: bool
    # What the rule's result replaces: the weight, or the gradient.
    target: Ref = WEIGHT
    # Whether small weights move into a flat buffer. None means where eager steps gain by that.
    flatten: bool | None = None
    # Ends the message that refuses a sparse gradient.
    sparse_advice: str = ""
    # The ranks that have the same gradients in every step, and so share the matrix work.
    process_group: Any = None


class StepInputs(NamedTuple):
    groups: Sequence[Group]
    state: State
    transforms: tuple[GradientTransform, ...]
    # What rules read by `given`: numbers that last, like a wrapper's, and those for this step only.
    settings: Mapping[str, Any]
    arguments: Mapping[str, Any]
    # False where a transform can change rows that have no gradient, or depends on their weights.
    rows_suffice: bool = True
    # What, beside the rule, stops a tensor from being updated before the others have gradients.
    needs_all_gradients: str | None = None

    def params(self) -> list[Tensor]:
        """All parameters. A parameter's place in this list is its `param_index`."""
        return params_in(self.groups)

    def containers_of_numbers(self) -> list[Any]:
        """What holds the numbers and options that last from step to step."""
        return [*self.groups, [*self.settings.values()]]

    def places(self) -> list[tuple[int, int]]:
        """For each param_index, the index of its group and its place there."""
        return [(i, j) for i, group in enumerate(self.groups) for j in range(len(group["params"]))]


class BorrowedParams(list[Tensor]):
    """The parameters, for the length of a `with` block.

    A plan reaches them only through this list, so it keeps none alive that the user has dropped.
    """

    def borrow(self, groups: Sequence[Group]) -> "BorrowedParams":
        self.clear()
        for group in groups:
            self += group["params"]
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        self.clear()
