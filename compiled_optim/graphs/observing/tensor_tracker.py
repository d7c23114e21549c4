"""The tensors and the optimizers that one call uses, each as it was at its first use."""

import threading
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from compiled_optim._torch import modes, private
from compiled_optim.core.in_backward import hooked_optimizers
from compiled_optim.core.wrapper import Wrapper
from compiled_optim.graphs import frames
from compiled_optim.graphs.engines import engine_side
from compiled_optim.graphs.operations import obstacles
from compiled_optim.graphs.operations.checks import Checks
from compiled_optim.graphs.operations.recording import Recording
from compiled_optim.graphs.watching import places
from compiled_optim.graphs.watching.watcher import Watcher
from compiled_optim.integrations.parameters import params_of


class FirstUse(NamedTuple):
    # Weak, so that the call frees what it would have freed.
    reference: weakref.ref[Tensor]
    requires_grad: bool
    address: int
    # The number of its gradient's memory.
    grad: int | None


class TensorTracker:
    """Owns the call's recording and its watcher, which both report the tensors that they meet."""

    def __init__(self, checks: Checks, inputs: list[Tensor]) -> None:
        self._checks = checks
        self._thread = threading.get_ident()
        self.recording = Recording(checks=checks, on_old=self.note_tensor)
        self.recording.mark_changing(inputs)
        self.watcher = Watcher(self.note_tensor)
        self.input_memories = {modes.memory_of(private.local_shard(each)) for each in inputs}
        self._tensors: dict[int, FirstUse] = {}
        # They are kept, so that no new gradient can pass for one of them.
        self._sparse_grads: list[Tensor] = []
        self._steps: Counter[Optimizer] = Counter()
        # The ids of the weights that were stepped, and the memories of their gradients.
        self.stepped: set[int] = set()
        self.stepped_grads: set[int] = set()
        # By a group's id, the keys that the call had written when that group was first stepped.
        self.written_early: dict[int, set[Any]] = {}
        self._numbers_at_steps: list[tuple[Optimizer, list[Any], list[frames.SourceLine]]] = []

    @contextmanager
    def noting_optimizers(self) -> Iterator[None]:
        with (
            register_optimizer_step_pre_hook(self._before_step),
            register_optimizer_step_post_hook(self._after_step),
        ):
            yield
        for optimizer, numbers, stack in self._numbers_at_steps:
            if not places.have_same_contents(numbers, _numbers_of(optimizer)):
                self._checks.refuse(obstacles.PASSING_NUMBER, stack)

    def note_tensor(self, tensor: Tensor) -> bool:
        """Return whether it is from before the call, and no input."""
        known = self._tensors.get(id(tensor))
        if known is not None and known.reference() is tensor:
            return True
        local = private.local_shard(tensor)
        if not modes.has_memory(local):
            return False
        if self.recording.is_new(tensor) or modes.memory_of(local) in self.input_memories:
            return False
        grad = tensor.grad if tensor.is_leaf else None
        if grad is not None:
            self.recording.mark_changing([grad])
            if grad.is_sparse:
                self._sparse_grads.append(grad)
        self._tensors[id(tensor)] = FirstUse(
            weakref.ref(tensor), tensor.requires_grad, address_of(tensor), memory_of_grad(tensor)
        )
        for hooks in filter(None, modes.hooks_of(tensor)):
            self.watcher.objects.name(hooks, "a gradient's hooks")
            self.watcher.escapes.note(hooks)
        return True

    def note_engine(self) -> None:
        """An update begins, which may be that of an optimizer that steps in backward."""
        for optimizer in hooked_optimizers():
            self._note_numbers(optimizer)

    def tensors(self) -> list[tuple[Tensor, FirstUse]]:
        """After the call, those that are still alive."""
        found = [(each.reference(), each) for each in self._tensors.values()]
        return [(tensor, each) for tensor, each in found if tensor is not None]

    def steps(self) -> dict[Optimizer, int]:
        """How often each engine has stepped, by the outermost optimizer that uses it."""
        steps = {each: count for each, count in self._steps.items() if engine_side(each)}
        for optimizer in hooked_optimizers():
            if any(id(param) in self._tensors for param in params_of(optimizer)):
                steps.setdefault(optimizer, 1)
                self._note_weights(optimizer)
                self.watcher.attributes.load(optimizer._backward_hooks, "is_accumulating")
        joined = [x.optim for x in steps if isinstance(x, Wrapper) and x._core is not None]
        return {each: count for each, count in steps.items() if each not in joined}

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        if threading.get_ident() == self._thread:
            with modes.without_function_modes():
                engine_side(optimizer)  # a switched optimizer is ours from now on
                self._note_weights(optimizer)

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if threading.get_ident() != self._thread:
            return
        self._steps[optimizer] += 1
        with modes.without_function_modes():
            self.stepped_grads.update(filter(None, map(memory_of_grad, params_of(optimizer))))
            if engine_side(optimizer):
                self._note_numbers(optimizer)
                stack = frames.stack_of_the_call()
                self._numbers_at_steps.append((optimizer, _numbers_of(optimizer), stack))
            elif obstacle := obstacles.of_optimizer(optimizer):
                self._checks.refuse(obstacle)

    def _note_weights(self, optimizer: Optimizer) -> None:
        watcher = self.watcher
        name = f"{watcher.objects.name_of(optimizer)}.param_groups"
        watcher.objects.name(optimizer.param_groups, name)
        watcher.escapes.note(optimizer.param_groups)
        for group in optimizer.param_groups:
            watcher.escapes.note(watcher.items.load(group, "params"))
        for param in params_of(optimizer):
            self.note_tensor(param)
            self.stepped.add(id(param))

    def _note_numbers(self, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups:
            own = self.watcher.log.places_of(group)
            written = {place.key for place in own if place.is_written or not place.holds()}
            self.written_early.setdefault(id(group), written)


def note_stream(streams: set[torch.cuda.Stream], _: Any) -> None:
    """A hook for autograd's nodes. It is here because what this file does is never traced."""
    streams.add(torch.cuda.current_stream())


def address_of(tensor: Tensor) -> int:
    local = private.local_shard(tensor)
    return local.data_ptr() if modes.is_addressable(local) else 0


def memory_of_grad(tensor: Tensor) -> int | None:
    grad = tensor.grad if tensor.is_leaf else None
    return None if grad is None else modes.memory_of(private.local_shard(grad))


def _numbers_of(optimizer: Optimizer) -> list[Any]:
    values = [value for group in optimizer.param_groups for value in group.values()]
    return [value for value in values if places.is_plain(value) or type(value) is tuple]
