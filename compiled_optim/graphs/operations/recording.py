"""One recording of a call: its operations, their numbers, and the memory that they use.

The same recording serves the check for obstacles, the audit, the rehearsal and the compiler.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch import modes, private
from compiled_optim.graphs import frames

from .checks import Checks
from .operation import Operation
from .script import Script
from .signature import Difference, Signature

# Arguments of these types go into a signature as they are.
_SIMPLE = {int, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}


@dataclass(slots=True, eq=False)
class Memory:
    """A storage that the call has made, or that stands for another one in each call."""

    weak: Any
    is_new: bool
    in_optimizer: bool = False
    # Its place among those that the signature names.
    number: int | None = None
    # Where it was made, if the recording has checks.
    stack: list[frames.SourceLine] | None = None


class Recording:
    """`interception.py` calls `begin` and `end` around each operation of the call.

    Args:
        expected: The signature that this call should have.
        checks: They get each operation outside the optimizers.
        on_old: It is called with each tensor from before the call, before an operation uses that.
    """

    def __init__(
        self,
        expected: Signature | None = None,
        checks: Checks | None = None,
        on_old: Callable[[Tensor], object] | None = None,
    ) -> None:
        self.checks = checks
        self._on_old = on_old
        self._expected = expected
        # If there is one, it gets every operation.
        self.script: Script | None = None
        self.signature: Signature = []
        self.memories: dict[int, Memory] = {}
        # The storages from before the call that it has used, and those that it has changed.
        self.used: set[int] = set()
        self.written: set[int] = set()
        self.generators: dict[int, torch.Generator] = {}
        self._difference: Difference | None = None
        self._count = 0

    def mark_changing(self, tensors: Iterable[Tensor]) -> None:
        """These are from before the call, but others will take their place in the next."""
        for tensor in map(private.local_shard, tensors):
            self.memories.setdefault(modes.memory_of(tensor), Memory(_weak(tensor), is_new=False))

    def is_new(self, tensor: Tensor) -> bool:
        memory = self.memories.get(modes.memory_of(private.local_shard(tensor)))
        return memory is not None and memory.is_new

    def survivors(self) -> dict[int, Memory]:
        """The storages that the call has made and that are still alive."""
        new = ((key, each) for key, each in self.memories.items() if each.is_new and each.weak)
        return {key: each for key, each in new if not each.weak.expired()}

    def difference(self) -> Difference | None:
        """After the call, the first operation that is not the expected one."""
        if self._expected and len(self.signature) < len(self._expected):
            return self._difference or Difference(None, self._expected[len(self.signature)], [])
        return self._difference

    def is_for_a_subclass(self, args: Any, kwargs: Any) -> bool:
        """Whether a tensor subclass, such as DTensor, will handle this operation itself."""
        tensors = modes.tensors_in(args, *kwargs.values())
        wrappers = [tensor for tensor in tensors if private.intercepts_operations(tensor)]
        if self._on_old is not None and not frames.is_inside_engine():
            with modes.without_function_modes():
                for tensor in wrappers:
                    if not self.is_new(tensor):
                        self._on_old(tensor)
        return bool(wrappers)

    def begin(self, op: Any, args: Any, kwargs: Any) -> Operation | None:
        """None if there is nothing to note after the operation."""
        facts = modes.facts_of(op)
        if facts.is_marker or (facts.is_view and not (self.checks or self.script)):
            return None
        with modes.without_function_modes():
            inputs = modes.tensors_in(*args, *kwargs.values())
            operation = Operation(op, facts, args, kwargs, inputs, frames.is_inside_engine())
            if facts.name == "lift_fresh":  # its argument has just been made from Python's data
                self._note_new(args[0], operation)
            if self._on_old is not None and not operation.in_optimizer:
                for tensor in inputs:
                    if not self.is_new(tensor):
                        self._on_old(tensor)
            if self.script is not None:
                self.script.begin(operation)
        return operation

    def end(self, operation: Operation, result: Any) -> None:
        with modes.without_function_modes():
            operation.results = modes.tensors_in(result)
            keys = list(map(modes.memory_of, operation.inputs))
            if not operation.facts.is_view:
                for tensor in operation.results:
                    if modes.memory_of(tensor) not in keys:
                        self._note_new(tensor, operation)
                if self.checks or self.script:
                    self._note_use(operation, keys)
                if not operation.in_optimizer:
                    self._sign(operation)
                    if self.checks is not None:
                        self.checks.after_operation(operation, self.is_new)
            if self.script is not None:
                self.script.end(operation, result, self.is_new)

    def _note_new(self, tensor: Tensor, operation: Operation) -> None:
        stack = frames.stack_of_the_call() if self.checks and not operation.in_optimizer else None
        memory = Memory(_weak(tensor), True, operation.in_optimizer, stack=stack)
        key = modes.memory_of(tensor)
        if tensor.layout is torch.strided:
            if self.memories.setdefault(key, memory) is memory and not operation.in_optimizer:
                memory.number = self._count
                self._count = self._count + 1
            return
        # Nothing keeps the number of a sparse tensor from being used again.
        self.memories[key] = memory
        if tensor.is_sparse:
            with private.without_modes():
                for part in private.sparse_entries(tensor):
                    memory = Memory(_weak(part), is_new=True, in_optimizer=True)
                    self.memories.setdefault(modes.memory_of(part), memory)

    def _note_use(self, operation: Operation, keys: list[int]) -> None:
        operation.written = modes.written_by(operation.op, operation.args, operation.kwargs)
        if not operation.in_optimizer:
            self.used.update(keys)
            self.written.update(map(modes.memory_of, operation.written))
        if (generator := operation.kwargs.get("generator")) is not None:
            self.generators.setdefault(modes.identity_of(generator), generator)

    def _sign(self, operation: Operation) -> None:
        """Add the operation to the signature, and note the first that is not the expected one."""
        keywords = self._describe(operation.kwargs.items()) if operation.kwargs else ()
        entry = operation.op, self._describe(operation.args), keywords
        if operation.facts.name == "lift_fresh" and operation.args[0].is_cpu:
            entry = operation.op, self._describe([operation.args[0].tolist()]), ()
        index = len(self.signature)
        expected = self._expected
        self.signature.append(entry)
        if expected is not None and self._difference is None:
            wanted = expected[index] if index < len(expected) else None
            if entry != wanted:
                self._difference = Difference(entry, wanted, frames.stack_of_the_call())

    def _describe(self, values: Any) -> tuple[Any, ...]:
        """An operation's arguments. This is most of what an audit costs."""
        described: list[Any] = []
        for value in values:
            if type(value) in _SIMPLE:
                pass
            elif isinstance(value, Tensor):
                where = None
                if value.layout is torch.strided:
                    where = self._number(value), value.storage_offset(), value.stride()
                value = Tensor, value.shape, value.dtype, where
            elif isinstance(value, list | tuple):
                value = self._describe(value)
            elif isinstance(value, float | complex):
                value = value if value == value else "nan"
            elif isinstance(value, torch.Generator):
                value = modes.identity_of(value)
            else:
                value = type(value).__name__
            described.append(value)
        return tuple(described)

    def _number(self, tensor: Tensor) -> int:
        """Memory from before the call goes by its own number, which is far larger than these."""
        key: int = modes.memory_of_dense(tensor)
        memory = self.memories.get(key)
        if memory is None:
            return key
        if memory.number is None:
            memory.number = self._count
            self._count = self._count + 1
        return memory.number


def _weak(tensor: Tensor) -> Any:
    return modes.WeakStorage(modes.storage_of(tensor)) if tensor.layout is torch.strided else None
