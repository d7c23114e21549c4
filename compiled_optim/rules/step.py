"""The vocabulary that rules are written in."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

Unit = Literal["tensor", "slice", "row", "column", "matrix", "matrix_column"]
Per = Literal["element", "tensor", "slice", "row", "column", "matrix_column", "group", "optimizer"]
Initial = float | Tensor | Callable[[tuple[int, ...]], Tensor]


@dataclass(frozen=True)
class MatrixState:
    """Stands for state of a shape of its own, which only matrix functions read and write."""

    name: str


class Noise(ABC):
    """What a matrix function gets for the operand `x.noise()`. Each draw gives new numbers.

    A draw has the shape `[batch, *shape]`, and the dtype of the rule's arithmetic.
    """

    @abstractmethod
    def uniform(self, *shape: int) -> Tensor:
        """Random numbers from 0 up to 1, which is left out."""

    @abstractmethod
    def normal(self, *shape: int) -> Tensor:
        """Random numbers of the standard normal distribution."""


class Step(ABC):
    """One parameter's update, as a rule sees it.

    A rule takes a `Step` and returns the new weight. It is called once, on symbolic tensors, and
    the engine turns what it did into kernels. It may use any out-of-place elementwise operation,
    and reduces only through the methods here, whose results broadcast against the weight.

    A unit is the set of elements that share one result: the whole "tensor", a "slice" `p[i]`, a
    "row" along the last dimension, a "column" `p[:, j]`, a "matrix" over the last two dimensions,
    or a "matrix_column" `p[..., :, j]`. A vector or scalar is always one unit.

    Attributes:
        weight: The parameter, in float32, or in float64 if it is that wide.
        grad: Its gradient in the same dtype, after any unscaling, clipping and wrappers.
        dtype: The parameter's own dtype, whatever the arithmetic's.
        device_type: The type of its device, such as "cuda".
        has_bf16: Whether that device multiplies bf16 matrices itself, instead of imitating it.
    """

    weight: Tensor
    grad: Tensor
    dtype: torch.dtype
    device_type: str
    has_bf16: bool

    @property
    @abstractmethod
    def ndim(self) -> int:
        """The parameter's rank."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The whole parameter's shape. Arithmetic with it compiles for each shape: use `size`."""

    @property
    @abstractmethod
    def listed(self) -> Tensor:
        """Which elements a sparse gradient lists, also with a zero. A dense one lists all."""

    @abstractmethod
    def hyper(self, name: str) -> Any:
        """The group's number `name` as a tensor, or its tuple of numbers as a tuple of tensors.

        A None in a tuple stays None. Where the number itself may be None, ask `option` first.
        """

    @abstractmethod
    def option(self, name: str, default: Any = None) -> Any:
        """The group's entry `name` as a Python value to branch on. Each value compiles apart."""

    @abstractmethod
    def ever_nonzero(self, name: str) -> bool:
        """Whether the group's number `name` has been anything but 0; it may be 0 again now."""

    @abstractmethod
    def state(
        self,
        name: str,
        per: Per = "element",
        initial: float | Tensor = 0.0,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """Declare the state `name`, and return its value before this update.

        Args:
            name: Its key in `optimizer.state`, or in the groups.
            per: It has one number for each "element", unit, "group" or "optimizer".
            initial: Its first value. One of the rule's values is taken at the first update.
            dtype: Keep it in this dtype, whatever `state_bits` and `precision` are.
        """

    @abstractmethod
    def store(self, **values: Tensor) -> None:
        """Give new values to state that `state` has declared."""

    @abstractmethod
    def count(
        self, name: str = "step", per: Literal["tensor", "group", "optimizer"] = "tensor"
    ) -> Tensor:
        """Count this update in the state `name`, and return the new count."""

    @abstractmethod
    def sum(self, value: Tensor, per: Unit = "tensor") -> Tensor:
        """The sum of `value`, which has a number for each element or finer unit, over each unit."""

    @abstractmethod
    def mean(self, value: Tensor, per: Unit = "tensor") -> Tensor:
        """The mean of `value` over each unit."""

    @abstractmethod
    def max(self, value: Tensor, per: Unit = "tensor") -> Tensor:
        """The largest of `value` in each unit."""

    @abstractmethod
    def size(self, per: Unit = "tensor") -> Tensor:
        """The number of elements in a unit."""

    @abstractmethod
    def sum_over_tensors(self, value: Tensor, per: Literal["all", "group"] = "all") -> Tensor:
        """The sum of a per-tensor `value` over this rule's tensors that have a gradient."""

    @abstractmethod
    def uniform(self, per: Literal["element", "tensor"] = "element") -> Tensor:
        """Random numbers from 0 up to 1, which are new in each call, tensor and update.

        They follow the optimizer's `seed`, are equal on all replicas, advance in a graph, resume
        exactly, and leave torch's generators alone.
        """

    @abstractmethod
    def normal(self, per: Literal["element", "tensor"] = "element") -> Tensor:
        """As `uniform`, but of the standard normal distribution."""

    @abstractmethod
    def noise(self) -> object:
        """An operand of `batched` or `between_steps`, which lets their function draw such numbers.

        The function gets an object whose `uniform(*shape)` and `normal(*shape)` return new numbers
        of the shape `[batch, *shape]` in each call.
        """

    @abstractmethod
    def map_matrices(
        self,
        function: Callable[[Tensor], Tensor],
        value: Tensor,
        dtype: torch.dtype | None = None,
        *,
        stack: bool = True,
        shared: bool = False,
    ) -> Tensor:
        """Apply a plain torch `function` to `value` as whole matrices, `[batch, rows, columns]`.

        It gets real tensors of `dtype`, may overwrite them, and returns the same shape. A 3-D
        weight is a stack of matrices, unless `stack` is False. Then, and at any higher rank, it is
        `(first, all the others)`. It is the simplest form of `batched`; see there for `shared`.
        """

    @abstractmethod
    def matrix_state(
        self,
        name: str,
        shape: Sequence[int],
        initial: Initial = 0.0,
        dtype: torch.dtype | None = None,
    ) -> MatrixState:
        """Declare state of any `shape`, for `batched` and `between_steps`.

        Where the weight is sharded, every rank keeps all of it.

        Args:
            name: Its key in `optimizer.state`.
            shape: Its shape, in integers.
            initial: What it starts as: a number, a real tensor that broadcasts to `shape`, or a
                function from `shape` to such a tensor. A function such as `torch.randn` gives the
                same values on every rank and in every run, and leaves torch's generators alone.
            dtype: It is kept in this, by default that of the arithmetic, whatever `state_bits` is.
        """

    @abstractmethod
    def batched(
        self,
        function: Callable[..., Any],
        *operands: Any,
        results: int = 1,
        into: Any = (),
        dtype: torch.dtype | None = None,
        when: Callable[[int], bool] | None = None,
        shared: bool = False,
        stack: bool = False,
    ) -> Any:
        """Run a plain torch function on several equal parameters at once, and return its results.

        Args:
            function: Gets real tensors whose first dimension is the batch, and returns its results
                followed by the new values of `into`. It may overwrite the rule's values and the
                state in `into`, and may call `x.hyper` and `x.option`.
            *operands: Matrix state, the rule's values, `x.noise()`, or lists of them. A value for
                every element comes as `[batch, *x.shape]`, and one for the whole tensor as
                `[batch, 1, 1]`.
            results: How many values of the weight's shape it returns. One is returned as it is,
                and any other number as a tuple.
            into: The matrix state that it writes. Later calls see the new values.
            dtype: That of the elementwise operands and results; by default the arithmetic's.
            when: Says from n whether it runs in the tensor's n-th update, counted from 1. A
                skipped step does not count. It then has no results, and no graph can replay a step
                in which it runs.
            shared: Let the GPUs of the optimizer's `process_group` each do a part, and exchange
                the outcome. That pays for a function that costs much more than sending its
                results. CPUs share every function, as their thread counts change the results.
            stack: Make the first dimension of the weight and of the state a part of the batch.
        """

    @abstractmethod
    def between_steps(
        self,
        function: Callable[..., Any],
        *operands: Any,
        into: Any,
        when: Callable[[int], bool],
        shared: bool = False,
    ) -> None:
        """As `batched`, but on state alone and after the step, which a graph can therefore replay.

        `operands` and `into` may also name elementwise state, which then keeps at least 16 bits.
        """

    def norm(self, value: Tensor, per: Unit = "tensor") -> Tensor:
        """The L2 norm of `value` over each unit."""
        return self.sum(value * value, per).sqrt()


class FullStep(Step):
    """What the built-in rules may also use. It is not public."""

    # The gradient before clipping and before any wrapper.
    unclipped: Tensor
    # Goes before the name of any state that is declared or stored.
    prefix: str
    # The parameter as its own dtype holds it, and for an observer, as it will after this update.
    stored_before: Tensor
    stored_after: Tensor

    @abstractmethod
    def awaited(self, name: str) -> Tensor:
        """As `hyper`, for a number that is None until the optimizer is told, ahead of any step."""

    @abstractmethod
    def has(self, name: str) -> bool:
        """Whether the group has a value for `name`."""

    @abstractmethod
    def replace_hyper(self, name: str, value: Tensor) -> None:
        """Make `hyper(name)` return `value` from here on."""

    @abstractmethod
    def step_input(self, name: str) -> Tensor:
        """A number that the optimizer supplies for all tensors, such as the loss."""

    @abstractmethod
    def set_next_input(self, name: str, value: Tensor) -> None:
        """Keep a number, equal for all tensors, as the next step's `step_input(name)`."""

    @abstractmethod
    def is_fresh(self, name: str, writes: Tensor | None = None) -> Tensor:
        """Whether the state `name` has never been written. `writes` says if it is now."""

    @abstractmethod
    def resolution(self, name: str) -> float:
        """The relative step between stored values of the state `name`; 0 from 32 bits up."""

    @abstractmethod
    def skip_if(self, condition: Tensor) -> None:
        """Where `condition` holds, write no weight, no state and no later next input."""
