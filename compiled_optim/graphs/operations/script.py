"""All the work of one call, as a list of steps on numbered buffers.

It holds no intermediate tensor, so recording it needs no more memory than the plain call.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compiled_optim._torch import graphs, modes, private

from .operation import ALLOCATORS, Operation


@dataclass(slots=True, eq=False)
class Buffer:
    nbytes: int
    device: torch.device
    # The memory that it must lie in. Without one, it gets some for as long as it is needed.
    storage: torch.UntypedStorage | None = None
    # Whether the call makes it, so that it has no contents before.
    is_new: bool = True


@dataclass(slots=True, frozen=True)
class TensorRef:
    """A tensor, by where it lies."""

    buffer: Buffer
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    is_conj: bool = False
    is_neg: bool = False


class Op(NamedTuple):
    """An operator's call. A tensor that no strides describe, such as a sparse one, is itself."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # Shaped like what it returns.
    results: Any
    written: list[Any]
    # The CPU's LSTM keeps what its backward pass needs only in grad mode.
    had_grad: bool = False
    is_view: bool = False
    in_optimizer: bool = False
    # Whether it has drawn random numbers. Attention without dropout does not.
    draws: bool = False

    def with_operands(self, function: Callable[[TensorRef], Any]) -> "Op":
        """The same call, with what `function` makes of each operand."""
        return self._replace(
            args=map_operands(function, self.args),
            kwargs=map_operands(function, self.kwargs),
            results=map_operands(function, self.results),
            written=map_operands(function, self.written),
        )


class OpaqueCall(NamedTuple):
    """Work that is no operation, such as a kernel of an optimizer."""

    run: Callable[[], object]


class Script:
    """Collects the steps. A buffer is pinned if replays must leave it where it lies now.

    Args:
        device: Where the steps run.
        weights: Those whose gradients kernels may read by address, or None if any tensor.
    """

    def __init__(self, device: torch.device, weights: list[Tensor] | None) -> None:
        self.device = device
        self._weights = weights
        self._steps: list[Op | OpaqueCall | None] = []
        # By a storage's number, with a weak reference to it.
        self._buffers: dict[int, tuple[Buffer, Any]] = {}
        # The buffers that may still move, and for each whether an optimizer has made it.
        self._unpinned: dict[int, bool] = {}
        self._before_view: tuple[Any, Any] = (), {}
        self._generators: dict[int, _GeneratorStates] = {}
        self._follow(_default_generator(device))
        # What it has seen the call do that no replay could.
        self.cause: str | None = None

    def steps(self, outputs: Iterable[Tensor]) -> list[Op | OpaqueCall]:
        """After the call. Replays leave `outputs` where they lie now."""
        for tensor in outputs:
            self._pin(private.local_shard(tensor))
        if self.frees_memory():
            raise RuntimeError(
                "rehearse=True and compile=True cannot replay code that frees a tensor's memory "
                "in place, as FSDP does: leave them out"
            )
        return [step for step in self._steps if step is not None]

    def frees_memory(self) -> bool:
        buffers = (buffer for buffer, _ in self._buffers.values() if buffer.nbytes)
        return any(each.storage is not None and not each.storage.nbytes() for each in buffers)

    def finish(self) -> None:
        for states in self._generators.values():
            self._follow(states.generator)

    def add_launch(self, launch: Callable[[], object]) -> None:
        with modes.without_function_modes():
            for key, in_optimizer in list(self._unpinned.items()):
                if in_optimizer or self._weights is None:
                    self._pin_memory(key)
            for weight in self._weights or ():
                if weight.grad is not None:
                    self._pin(private.local_shard(weight.grad))
        self._steps.append(OpaqueCall(launch))

    def begin(self, operation: Operation) -> None:
        if operation.facts.is_view:
            self._before_view = self._describe(operation.args), self._describe(operation.kwargs)
        elif operation.facts.is_random:
            self._follow(self._generator_of(operation))

    def end(self, operation: Operation, result: Any, is_new: Callable[[Tensor], bool]) -> None:
        op, facts = operation.op, operation.facts
        for tensor in filter(modes.is_addressable, operation.results):
            if is_new(tensor) and (key := modes.memory_of(tensor)) not in self._buffers:
                weak = modes.WeakStorage(modes.storage_of(tensor))
                self._buffers[key] = Buffer(0, tensor.device), weak
                self._unpinned[key] = operation.in_optimizer
        results = self._describe(result)
        tensors = operation.inputs + operation.results
        is_dense = all(map(modes.is_addressable, tensors))
        for tensor in tensors:
            if tensor.device != self.device or not is_dense:
                self._pin(tensor)
        if facts.is_view:
            self._steps.append(Op(op, *self._before_view, results, [], is_view=True))
            return
        only_reads = not (result is None or operation.results or operation.written)
        if facts.name in ALLOCATORS or only_reads:
            return  # such as the reads with which a CPU checks `one_hot`
        args = self._describe(operation.args)
        kwargs = self._describe(operation.kwargs)
        if facts.name == "lift_fresh":
            with private.without_modes():
                op = torch.ops.aten.clone.default
                args = (self._operand(result.clone()),)
        written = self._describe(operation.written)
        step = Op(op, args, kwargs, results, written, torch.is_grad_enabled())
        states = self._states_of(operation) if facts.is_random else None
        draws = states is not None and states.has_moved()
        self._steps.append(step._replace(in_optimizer=operation.in_optimizer, draws=draws))
        if states is not None and draws:
            states.note_draw(self._steps)

    def _states_of(self, operation: Operation) -> "_GeneratorStates":
        return self._generators[modes.identity_of(self._generator_of(operation))]

    def _generator_of(self, operation: Operation) -> torch.Generator:
        positional = (each for each in operation.args if isinstance(each, torch.Generator))
        default = _default_generator(self.device)
        return operation.kwargs.get("generator") or next(positional, default)

    def _follow(self, generator: torch.Generator) -> None:
        key = modes.identity_of(generator)
        if key not in self._generators:
            self._generators[key] = _GeneratorStates(generator, self._steps)
        elif not self._generators[key].follow(self._steps):
            self.cause = "it sets the state of a generator of torch, which a replay would not do.\n"

    def _describe(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._operand(value)
        if isinstance(value, dict):
            return {key: self._describe(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._describe(item) for item in value]
        if isinstance(value, tuple):
            return tuple(self._describe(item) for item in value)
        return value

    def _operand(self, tensor: Tensor) -> Any:
        if not modes.is_addressable(tensor):
            with private.without_modes():
                return tensor.detach()
        storage = modes.storage_of(tensor)
        key = modes.memory_of(tensor)
        if key not in self._buffers:
            self._buffers[key] = Buffer(0, tensor.device, storage, is_new=False), None
        buffer = self._buffers[key][0]
        buffer.nbytes = max(buffer.nbytes, storage.nbytes())
        return TensorRef(
            buffer,
            offset=int(tensor.storage_offset()),
            shape=tuple(tensor.shape),
            strides=tensor.stride(),
            dtype=tensor.dtype,
            is_conj=tensor.is_conj(),
            is_neg=tensor.is_neg(),
        )

    def _pin(self, tensor: Tensor) -> None:
        if (key := modes.memory_of(tensor)) in self._unpinned:
            self._pin_memory(key)

    def _pin_memory(self, key: int) -> None:
        """One that has been freed already needs no fixed place."""
        buffer, weak = self._buffers[key]
        buffer.storage = graphs.revive(weak)
        del self._unpinned[key]


class _GeneratorStates:
    """Adds steps that save and restore a generator's state wherever the call has wound it back.

    Activation checkpointing does that, and it is no operation.
    """

    def __init__(self, generator: torch.Generator, steps: list[Any]) -> None:
        self.generator = generator
        # For each state that it has had, the empty step at which a replay could save its own.
        self._places: dict[bytes, int] = {}
        self._saved: dict[int, Tensor] = {}
        self.note_draw(steps)

    def note_draw(self, steps: list[Any]) -> None:
        self._last = self._state()
        self._places.setdefault(self._last, len(steps))
        steps.append(None)

    def has_moved(self) -> bool:
        return self._state() != self._last

    def follow(self, steps: list[Any]) -> bool:
        """False if it has been given a state that it never had in this call."""
        state = self._state()
        if state == self._last:
            return True
        self._last = state
        place = self._places.get(state)
        if place is not None:
            steps[place] = OpaqueCall(partial(_save, self.generator, self._saved, place))
            steps.append(OpaqueCall(partial(_restore, self.generator, self._saved, place)))
        return place is not None

    def _state(self) -> bytes:
        with private.undisturbed():
            return bytes(self.generator.get_state().tolist())


def _save(generator: torch.Generator, saved: dict[int, Tensor], place: int) -> None:
    saved[place] = generator.get_state()


def _restore(generator: torch.Generator, saved: dict[int, Tensor], place: int) -> None:
    generator.set_state(saved[place])


def _default_generator(device: torch.device) -> torch.Generator:
    is_cuda = device.type == "cuda"
    return torch.cuda.default_generators[device.index] if is_cuda else torch.default_generator


def operands_in(*values: Any) -> list[TensorRef]:
    found = []
    for value in values:
        if isinstance(value, TensorRef):
            found.append(value)
        elif isinstance(value, dict):
            found += operands_in(*value.values())
        elif isinstance(value, list | tuple):
            found += operands_in(*value)
    return found


def map_operands(function: Callable[[TensorRef], Any], value: Any) -> Any:
    if isinstance(value, TensorRef):
        return function(value)
    if isinstance(value, dict):
        return {key: map_operands(function, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_operands(function, item) for item in value)
    return value
