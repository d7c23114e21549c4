"""What a CUDA graph does, on a CPU: it repeats the same operations on the same memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._torch import cuda, modes, private

_DO_NO_WORK = (torch.Tag.inplace_view, torch.Tag.data_dependent_output)


class Rehearsal(modes.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._work: list[Callable[[], object]] = []
        self._tensors: list[Tensor] = []
        # For each state that the generator had while recording, the one in its place this time.
        self._random_states: dict[bytes, Tensor] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Unlike a capture this also does the work, and so stands for the first replay."""
        self._follow_generator()
        with modes.as_a_capture_sees_it(), cuda.rehearsing(self._work.append), self:
            yield
        self._follow_generator()
        if any(map(private.is_freed, self._tensors)):
            raise RuntimeError(
                "a rehearsal cannot replay code that frees a tensor's memory in place, as FSDP "
                "does: rehearse without it"
            )

    def replay(self) -> None:
        self._random_states.clear()
        with private.undisturbed(), torch.inference_mode():
            for work in self._work:
                work()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = list(modes.tensors_in(*args, *kwargs.values()))
        if any(map(private.intercepts_operations, given)):
            return NotImplemented  # it comes back as operations on the plain tensors inside
        if is_random := torch.Tag.nondeterministic_seeded in op.tags:
            self._follow_generator()
        result = op(*args, **kwargs)

        known, results = set(map(modes.memory_of, given)), list(modes.tensors_in(result))
        new = {at: t for at, t in enumerate(results) if modes.memory_of(t) not in known}
        is_view = op.namespace == "aten" and results and not new
        if not (
            (is_view and not modes.written_by(op, args, kwargs))
            or op.namespace == "profiler"
            or any(tag in op.tags for tag in _DO_NO_WORK)
        ):
            call = partial(op, *self._pinned(args), **self._pinned(kwargs))
            self._work.append(partial(_repeat, call, self._pinned(new), torch.is_grad_enabled()))
        if is_random:
            self._follow_generator()
        return result

    def _pinned(self, value: Any) -> Any:
        """Each tensor's present memory and shape, whatever later becomes of the tensor."""
        if isinstance(value, Tensor):
            self._tensors.append(value.detach())
            return self._tensors[-1]
        if isinstance(value, dict):
            return {key: self._pinned(item) for key, item in value.items()}
        return [*map(self._pinned, value)] if isinstance(value, list | tuple) else value

    def _follow_generator(self) -> None:
        """Activation checkpointing winds the generator back, which is no operation."""
        with private.undisturbed():
            state = bytes(torch.get_rng_state().tolist())
        self._work.append(partial(_return_to, self._random_states, state))


def _return_to(states: dict[bytes, Tensor], state: bytes) -> None:
    torch.set_rng_state(states.setdefault(state, torch.get_rng_state()))


def _repeat(call: partial[Any], targets: dict[int, Tensor], had_grad: bool) -> None:
    # The CPU's LSTM keeps what its backward pass needs only in grad mode.
    with torch.set_grad_enabled(had_grad):
        result = call()
    modes.wait_for_collective(call.func, result)
    for at, tensor in enumerate(modes.tensors_in(result)):
        if at in targets and tensor.is_sparse:  # `copy_` would give it other memory
            modes.copy_each(*map(private.sparse_entries, (targets[at], tensor)))
        elif at in targets:
            targets[at].copy_(tensor)
