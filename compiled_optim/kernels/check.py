"""Compares a new kernel with the eager function, at sizes that it was not compiled for."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from .launch import Kernel
from .source import Source
from .tiles import Cut

# Tiles of odd sizes, of one element (Inductor takes every size to be at least 2), and of vectors.
_CUTS = (
    Cut((3, 3, 45), (2, 2, 37), (2, 2, 2)),
    Cut((1, 1, 1), (1, 1, 1), (1, 1, 1)),
    Cut((2, 3, 48), (2, 3, 48), (1, 1, 1)),
)
# The elements that each tensor has of an operand. Those that no tile covers must stay as they are.
_ROOM = 1024
_CPU = torch.device("cpu")


def check(kernel: Kernel, source: Source, device: torch.device) -> None:
    """Run both on three random tensors, and raise a RuntimeError if any operand differs."""
    cuts = _cuts_for(source)
    counts = [math.prod(cut.counts) for cut in cuts]
    first_tiles = accumulate([0, *counts[:-1]])
    rows = [cut.row(first) for cut, first in zip(cuts, first_tiles, strict=True)]
    # In the order of `source.TABLES`.
    tables = [
        ([tensor for tensor, count in enumerate(counts) for _ in range(count)], torch.int32),
        ([cell for row in rows for cell in row], torch.int64),
        ([1, 1, 1], torch.int8),
        ([1, 0, 1], torch.int64),
    ]
    generator = torch.Generator().manual_seed(0)
    dtypes = {pointer.operand: pointer.dtype for pointer in source.pointers}
    expected = [_random(dtypes[operand], generator) for operand in sorted(dtypes)]
    actual = [_copy(tensor, device) for tensor in expected]

    passed = [_upload(values, dtype, device) for values, dtype in tables]
    parameters: list[Any] = [values for values, _ in tables]
    for operand, tensor in enumerate(actual):
        starts = [2 * _ROOM, 0, _ROOM]
        if f"read64(operand{operand}," in dict(source.lookups)[f"at{operand}"]:
            first = tensor.data_ptr() // tensor.itemsize
            passed.append(_upload([first + start for start in starts], torch.int64, device))
            parameters.append(starts)
        else:
            passed.append(tensor)
            parameters.append(0)
    kernel.bind([tensor.data_ptr() for tensor in passed], sum(counts), False)()
    _run_eagerly(source, parameters, sum(counts), expected)
    for operand, (found, wanted) in enumerate(zip(actual, expected, strict=True)):
        if not _agree(_copy(found, _CPU), wanted):
            raise RuntimeError(f"a kernel differs from the eager rule in its operand {operand}")


def _cuts_for(source: Source) -> list[Cut]:
    rank = len(source.loops.axes)
    cuts = [Cut(cut.extents[-rank:], cut.lengths[-rank:], cut.counts[-rank:]) for cut in _CUTS]
    if source.is_per_tensor:
        return [Cut(cut.lengths, cut.lengths, (1,)) for cut in cuts]
    if fixed := source.loops.fixed:
        ones = (1,) * len(fixed)
        return [
            Cut((cut.extents[0], *fixed), (cut.lengths[0], *fixed), (cut.counts[0], *ones))
            for cut in cuts
        ]
    return cuts


def _run_eagerly(source: Source, parameters: list[Any], tiles: int, memory: list[Tensor]) -> None:
    """Tables are lists here, and each operand's addresses count from the start of its memory."""
    names = dict(zip(source.parameters, parameters, strict=True))
    read = list.__getitem__
    names.update(read8=read, read32=read, read64=read, narrow=int, least=min)
    assignments = "\n".join(f"{name} = {value}" for name, value in source.lookups)
    lookups = compile(assignments, "lookups", "exec")
    function = source.function(_load, _store)
    for tile in range(tiles):
        names["tile"] = tile
        exec(lookups, names)
        pointers = []
        for pointer in source.pointers:
            start = names[f"at{pointer.operand}"] // pointer.dtype.itemsize
            pointers.append(memory[pointer.operand][start:])
        sizes = [torch.empty(names[size], device=_CPU) for size in source.sizes]
        function(*pointers, *sizes)


def _random(dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    if not dtype.is_floating_point:
        most = 2 if dtype == torch.bool else 100
        return torch.randint(most, (3 * _ROOM,), generator=generator, device=_CPU).to(dtype)
    # Values that every dtype holds exactly, and that a logarithm or a power can take.
    return torch.randint(16, 120, (3 * _ROOM,), generator=generator, device=_CPU).to(dtype) / 128


def _load(memory: Tensor, strides: Sequence[int], shape: Sequence[int]) -> Tensor:
    return memory.as_strided(shape, strides).clone()


def _store(memory: Tensor, strides: Sequence[int], value: Tensor) -> None:
    memory.as_strided(value.shape, strides).copy_(value)


def _upload(values: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return _copy(torch.tensor(values, dtype=dtype, device=_CPU), device)


def _copy(tensor: Tensor, device: torch.device) -> Tensor:
    """Waits by an event, which a check for host reads of the user's tensors lets pass."""
    copy = tensor.to(device, copy=True, non_blocking=True)
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).record_event().synchronize()
    return copy


def _agree(found: Tensor, wanted: Tensor) -> bool:
    if wanted.dtype == torch.int8:  # codes, which may round either way
        return bool(((found.int() - wanted.int()).abs() <= 1).all())
    if not wanted.is_floating_point():
        return torch.equal(found, wanted)
    # A rule may cast to float32 itself, and stochastic rounding may go either way.
    tolerance = max(2 * torch.finfo(wanted.dtype).eps, 1e-3)
    scale = float(wanted.double().nan_to_num(0, 0, 0).abs().median())
    close = torch.isclose(found.double(), wanted.double(), tolerance, tolerance * scale, True)
    return bool(close.all())
