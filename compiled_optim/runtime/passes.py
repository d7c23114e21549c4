"""What a cohort asks of whatever runs its stages."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ..compiler.operands import Ref
from ..storage.slot import Slot

# Gradients by ordinal; None where there is none.
Grads = Sequence[Any] | Mapping[int, Any]


class Passes(ABC):
    """`vectors` holds what is shared by the slots, or has one value for each."""

    # How many of Inductor's kernels the step that is open runs.
    launches = 0

    def __init__(self, slots: Sequence[Slot], vectors: dict[Ref, Tensor]) -> None:
        self.slots, self.vectors = slots, vectors
        self.program, self.device = slots[0].program, slots[0].device

    @property
    @abstractmethod
    def marks(self) -> bytes:
        """For each slot, 0 if it is idle."""

    @abstractmethod
    def follow_homes(self) -> None:
        """The slots' state has other memory now."""

    @abstractmethod
    def point_at(self, weights: Sequence[Any], grads: Sequence[Any]) -> None:
        """Take readable weights and gradients, with None for idle slots."""

    @abstractmethod
    def open(self, is_capturing: bool) -> object:
        """Get ready to run, writing no weight and no state. Return what a graph must keep alive."""

    @abstractmethod
    def run(self, number: int) -> Tensor | None:
        """Run a stage. Return its sums over whole tensors, one row a sum and one column a slot.

        Later stages read those very totals.
        """

    def close(self) -> None:  # noqa: B027
        """Let go of the gradients."""
