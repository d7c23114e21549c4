"""Turns a stage's source into something to call: eagerly as it is, or compiled once a process."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import private

# Inductor tunes a kernel for the first sizes that it sees, so these are typical ones. They all
# differ, which lets each be recognised among the compiled function's arguments.
_TYPICAL = {"rows": 16, "middle": 3, "last": 768, "members": 5, "tensors": 200, "groups": 2}
_TYPICAL_ELEMENTS = 2**20


class Operand(NamedTuple):
    dtype: torch.dtype
    shape: tuple[str | int, ...]


@dataclass(frozen=True)
class Source:
    """A stage's function. Rules that generate the same code share one compiled kernel."""

    code: str
    operands: tuple[Operand, ...]
    threaded: bool
    function: Callable[..., None] = field(compare=False)


@dataclass(frozen=True)
class Kernel:
    function: Callable[[list[Any]], Any]
    # For each argument, the operand that it is, and the dimension if it is only that one's size.
    arguments: tuple[tuple[int, int | None], ...]

    def arrange(self, operands: Sequence[Tensor]) -> list[Any]:
        return [operands[i] if dim is None else operands[i].shape[dim] for i, dim in self.arguments]


_compiled: dict[tuple[Source, torch.device], Kernel] = {}
_lock = threading.RLock()


def compile_count() -> int:
    """The number of kernels that Inductor has compiled in this process."""
    return len(_compiled)


def get_kernel(source: Source, device: torch.device, compiled: bool) -> Kernel:
    if not compiled:
        operands = tuple((i, None) for i in range(len(source.operands)))
        return Kernel(lambda arguments: source.function(*arguments), operands)
    with _lock:
        if (source, device) not in _compiled:
            _compiled[source, device] = _compile(source, device)
        return _compiled[source, device]


def _compile(source: Source, device: torch.device) -> Kernel:
    """Compile on scratch tensors, so that a failure cannot touch weights or state."""
    places = {
        size: (index, dim)
        for index, operand in enumerate(source.operands)
        for dim, size in enumerate(operand.shape)
        if isinstance(size, str)
    }
    tile = max(
        torch.Size(_TYPICAL.get(str(n), 1) if isinstance(n, str) else n for n in shape).numel()
        for _, shape in source.operands
    )
    sizes = {**_TYPICAL, "tiles": _TYPICAL_ELEMENTS // tile}
    examples = [
        torch.zeros(
            [sizes[n] if isinstance(n, str) else n for n in shape], dtype=dtype, device=device
        )
        for dtype, shape in source.operands
    ]
    dynamic_dims = [
        [dim for dim, size in enumerate(shape) if isinstance(size, str)]
        for _, shape in source.operands
    ]
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        function, taken = private.compile_unguarded(
            source.function, examples, dynamic_dims, threaded=source.threaded
        )
    tensor_places = {id(example): (index, None) for index, example in enumerate(examples)}
    size_places = {sizes[name]: place for name, place in places.items()}
    arguments = (
        tensor_places[id(item)] if isinstance(item, Tensor) else size_places[item] for item in taken
    )
    return Kernel(function, tuple(arguments))
