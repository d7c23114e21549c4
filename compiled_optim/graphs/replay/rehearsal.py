"""What a CUDA graph does, on a CPU: it repeats the same operations on the same memory."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch import modes, private
from compiled_optim.graphs.operations.script import (
    Op,
    OpaqueCall,
    TensorRef,
    map_operands,
    operands_in,
)

from .arena import Arena


class Rehearsal:
    def __init__(self, steps: Sequence[Op | OpaqueCall], device: torch.device) -> None:
        steps = [step for step in steps if isinstance(step, OpaqueCall) or not step.is_view]
        with private.undisturbed():
            self._arena = Arena(list(map(operands_in, steps)), device)
            self._work = [bind(step, self._arena.tensor) for step in steps]

    def replay(self) -> None:
        with private.undisturbed(), torch.inference_mode():
            for work in self._work:
                work()

    def auditing(self, _: object) -> AbstractContextManager[None]:
        self._arena.release()
        return nullcontext()


def bind(step: Op | OpaqueCall, tensor_of: Callable[[TensorRef], Tensor]) -> Callable[[], object]:
    """A call that takes the step, and leaves its results in their buffers."""
    if isinstance(step, OpaqueCall):
        return step.run
    args = map_operands(tensor_of, step.args)
    kwargs = map_operands(tensor_of, step.kwargs)
    call = partial(step.op, *args, **kwargs)
    inputs = {operand.buffer for operand in operands_in(step.args, step.kwargs)}
    if step.draws and not step.written:  # `rand_like` may have its own result for a pattern
        inputs = set()

    def target_of(operand: TensorRef) -> Tensor | None:
        return None if operand.buffer in inputs else tensor_of(operand)

    targets = map_operands(target_of, step.results)
    if step.had_grad or modes.tensors_in(targets) or modes.facts_of(step.op).is_collective:
        return partial(_repeat, call, targets, step.had_grad)
    return call


def _repeat(call: partial[Any], targets: Any, had_grad: bool) -> None:
    with torch.set_grad_enabled(had_grad):
        result = call()
    modes.wait_for_collective(call.func, result)
    pairs = _pairs(targets, result)
    if len(pairs) == 1:
        target, source = pairs[0]
        target.copy_(source)
    elif pairs:
        modes.copy_each(*zip(*pairs, strict=True))


def _pairs(target: Any, result: Any) -> list[tuple[Tensor, Tensor]]:
    """Each tensor of a result, with the one that it must be copied into."""
    if isinstance(target, list | tuple):
        return [pair for each in zip(target, result, strict=True) for pair in _pairs(*each)]
    if not isinstance(target, Tensor) or result is None:
        return []
    if target.is_sparse:  # `copy_` would give it other memory
        entries = zip(private.sparse_entries(target), private.sparse_entries(result), strict=True)
        return list(entries)
    return [(target, result)] if modes.is_addressable(target) and target.numel() else []
