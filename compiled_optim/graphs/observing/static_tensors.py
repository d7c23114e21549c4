"""The tensors from outside that a graph uses by their addresses."""

from operator import attrgetter

from torch import Tensor

from compiled_optim._torch import modes, private
from compiled_optim.engine.storage.watch import Forms
from compiled_optim.graphs.values.inputs import memories_of

_requires_grad = attrgetter("requires_grad")


class StaticTensors:
    """The weights, buffers and other tensors that outlast a call, as the observed call left them.

    Args:
        tensors: All of them.
        steady: Those whose `requires_grad` the call leaves as it finds it.
        written: The numbers of the memories that the call changes.
    """

    def __init__(self, tensors: list[Tensor], steady: list[Tensor], written: set[int]) -> None:
        self.tensors = tensors

        self._placed = [t for t in tensors if modes.is_addressable(private.local_shard(t))]
        self._has_shards = any(private.local_shard(each) is not each for each in self._placed)
        self._forms = Forms(self._local_tensors(), with_addresses=True)

        self._steady = steady
        self._flags = list(map(_requires_grad, steady))
        steady_ids = set(map(id, steady))
        self._hooked = [t for t in tensors if t.requires_grad or id(t) not in steady_ids]
        self._hooks = list(map(modes.hooks_of, self._hooked))

        memories = memories_of(tensors)
        self._used = set(memories)
        self._written = written & self._used
        self.written = [t for t, memory in zip(tensors, memories, strict=True) if memory in written]

    def applies(self) -> bool:
        """Whether the same ones require a gradient and have hooks."""
        return (
            list(map(_requires_grad, self._steady)) == self._flags
            and list(map(modes.hooks_of, self._hooked)) == self._hooks
        )

    def is_intact(self) -> bool:
        """Whether they still lie where they lay."""
        return self._forms.hold(self._local_tensors())

    def overlaps(self, inputs: list[Tensor], changed: list[int]) -> bool:
        """Whether a call would see a write through another tensor, which a copy would not show."""
        try:
            memories = list(map(modes.memory_of_dense, inputs))
        except RuntimeError:  # one of them is not dense
            memories = memories_of(inputs)
        if not self._written.isdisjoint(memories):
            return True
        for index in changed:
            own = inputs[index]
            memory = memories[index]
            others = (t for t, each in zip(inputs, memories, strict=True) if each == memory)
            if memory in self._used or any(t is not own and _meet(t, own) for t in others):
                return True
        return False

    def _local_tensors(self) -> list[Tensor]:
        return list(map(private.local_shard, self._placed)) if self._has_shards else self._placed


def _meet(one: Tensor, other: Tensor) -> bool:
    start, end = _address_range(one)
    other_start, other_end = _address_range(other)
    return start < other_end and other_start < end


def _address_range(tensor: Tensor) -> tuple[int, int]:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    length = 1 + sum((size - 1) * stride for size, stride in steps)
    return tensor.data_ptr(), tensor.data_ptr() + length * tensor.itemsize
