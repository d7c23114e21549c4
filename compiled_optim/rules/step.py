"""The vocabulary that rules are written in."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Literal

from torch import Tensor

Unit = Literal["tensor", "slice", "row", "column"]


class Step(ABC):
    """One parameter's update, as a rule sees it.

    A rule takes a `Step` and returns the new weight. It is called once, on symbolic tensors, and
    the engine turns what it did into kernels. It may use any out-of-place elementwise operation,
    and reduces only through `sum`, `norm` and `mean`, whose results broadcast against the weight.

    A unit is the set of elements that share one result: the whole "tensor", a "slice" `p[i]`, a
    "row" along the last dimension, or a "column" `p[:, j]`. A vector or scalar is always one unit.
    """

    weight: Tensor
    grad: Tensor

    @property
    @abstractmethod
    def ndim(self) -> int:
        """The parameter's rank."""

    @abstractmethod
    def hyper(self, name: str) -> Any:
        """The group's number `name` as a tensor, or its tuple of numbers as a tuple of tensors."""

    @abstractmethod
    def option(self, name: str, default: Any = None) -> Any:
        """The group's entry `name` as a Python value to branch on. Each value compiles apart."""

    @abstractmethod
    def state(
        self,
        name: str,
        per: Literal["element", "tensor", "column"] = "element",
        initial: float = 0.0,
    ) -> Tensor:
        """The state `name` before this update."""

    @abstractmethod
    def store(self, **values: Tensor) -> None:
        """Give new values to state that `state` has declared."""

    @abstractmethod
    def count(self, name: str = "step") -> Tensor:
        """Count this update in the state `name`, and return the new count."""

    @abstractmethod
    def sum(self, value: Tensor, per: Unit = "tensor") -> Tensor:
        """The sum of an elementwise `value` over each unit."""

    @abstractmethod
    def size(self, per: Unit = "tensor") -> Tensor:
        """The number of elements in a unit."""

    def norm(self, value: Tensor, per: Unit = "tensor") -> Tensor:
        """The L2 norm of `value` over each unit."""
        return self.sum(value * value, per).sqrt()

    def mean(self, value: Tensor, per: Unit = "tensor") -> Tensor:
        """The mean of `value` over each unit."""
        return self.sum(value, per) * (1 / self.size(per))


class FullStep(Step):
    """What the built-in rules may also use. It is not public."""

    @abstractmethod
    def has(self, name: str) -> bool:
        """Whether the group has an entry `name`."""

    @abstractmethod
    def ever_nonzero(self, name: str) -> bool:
        """Whether the group's number `name` has been anything but 0; it may be 0 again now."""

    @abstractmethod
    def replace_hyper(self, name: str, value: Tensor) -> None:
        """Make `hyper(name)` return `value` from here on."""

    @abstractmethod
    def given(self, name: str) -> Tensor:
        """A number that the optimizer supplies for all tensors, such as the loss."""

    @abstractmethod
    def carry(self, name: str, value: Tensor) -> None:
        """Keep a number, equal for all tensors, as the next step's `given(name)`."""

    @abstractmethod
    def is_fresh(self, name: str, writes: Tensor) -> Tensor:
        """Whether the state `name` has never been written. `writes` says if it is now."""

    @abstractmethod
    def sum_over_tensors(self, *values: Tensor, per: Literal["group", "all"]) -> tuple[Tensor, ...]:
        """Sums of per-tensor values over the tensors that have a gradient."""

    @abstractmethod
    def skip_if(self, condition: Tensor) -> None:
        """Where `condition` holds, write no weight, no state and no later `carry`."""


Rule = Callable[[Step], Tensor]
