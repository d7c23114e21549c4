"""What a call needs of the weights' `grad`, and what it does to it."""

from dataclasses import dataclass, field
from itertools import repeat
from operator import attrgetter, is_

from torch import Tensor

from compiled_optim.graphs.operations.recording import Recording

from .tensor_tracker import memory_of_grad

get_grad = attrgetter("grad")


@dataclass
class GradientUse:
    # The weights that must come to a call without a gradient, and those that must have one.
    cleared: list[Tensor] = field(default_factory=list)
    present: list[Tensor] = field(default_factory=list)
    # Those among the second whose gradient the call reads or adds to, and whether it adds.
    read: list[Tensor] = field(default_factory=list)
    accumulates: bool = False
    # Those whose `grad` it sets, and those among them that get a new tensor.
    assigned: list[Tensor] = field(default_factory=list)
    renewed: list[Tensor] = field(default_factory=list)

    def add(
        self,
        tensor: Tensor,
        grad_before: int | None,
        is_asked: bool,
        used: set[int],
        recording: Recording,
    ) -> None:
        """Note what the call has done with one tensor's gradient.

        Args:
            tensor: A tensor from before the call.
            grad_before: The number of its gradient's memory then, if it had a gradient.
            is_asked: Whether Python or an optimizer has looked at its `grad`.
            used: The numbers of the memories that operations or optimizers have used.
            recording: The call's operations.
        """
        is_assigned = memory_of_grad(tensor) != grad_before
        if grad_before is None:
            if is_assigned or is_asked:
                self.cleared.append(tensor)
        elif grad_before in used:
            self.present.append(tensor)
            self.read.append(tensor)
            self.accumulates |= grad_before in recording.written
        elif is_asked and not is_assigned:
            self.present.append(tensor)
        if is_assigned:
            self.assigned.append(tensor)
            if tensor.grad is not None and (tensor.grad.is_sparse or recording.is_new(tensor.grad)):
                self.renewed.append(tensor)

    def applies(self) -> bool:
        """Whether the same weights have a gradient now. Each replay asks, so this has no loop."""
        if self.cleared and not all(map(is_, map(get_grad, self.cleared), repeat(None))):
            return False
        return not (self.present and any(map(is_, map(get_grad, self.present), repeat(None))))

    def read_grads(self) -> list[Tensor]:
        return list(map(get_grad, self.read))
