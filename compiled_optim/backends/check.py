"""Holds a new kernel to the eager function, at sizes other than those it was compiled for."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..compiler.operands import WITHIN_TILE
from .launch import Kernel
from .source import ALIGNMENT, Access, Source

# Tiles, rows, middle, last and groups. Inductor takes every size to be at least 2.
_SIZES = ((5, 3, 2, 37, 3), (1, 1, 1, 1, 1))


def check(kernel: Kernel, source: Source, device: torch.device) -> None:
    for tiles, *free, groups in _SIZES:
        if source.kind.aligned:
            free[-1] = min(free[-1], 3) * ALIGNMENT
        rows, middle, last = (fixed or n for fixed, n in zip(source.kind, free, strict=False))
        sizes = source.size_values(tiles, (rows, middle, last), groups)
        expected = _scratch(source, tiles, rows, middle * last, groups)
        # What is read and written through different arguments is still the same memory.
        copies = {id(tensor): _copy(tensor, device) for tensor in expected}
        actual = [copies[id(tensor)] for tensor in expected]

        lengths = [torch.empty(sizes[name]) for name in source.sizes]
        source.function(_load, _store)(*expected, *lengths)
        for launch in kernel.bind([tensor.data_ptr() for tensor in actual], sizes, False):
            launch()
        for argument, found, wanted in zip(source.arguments, actual, expected, strict=True):
            if not _agree(_copy(found, torch.device("cpu")), wanted):
                raise RuntimeError(
                    f"a kernel differs from the eager rule in its {argument.ref.role} "
                    f"at the sizes {tiles, rows, middle, last}"
                )


def _scratch(source: Source, tiles: int, rows: int, row: int, groups: int) -> list[Tensor]:
    """Two tiles a tensor, in a jumbled order, with gaps that must stay as they are."""
    generator = torch.Generator().manual_seed(0)
    pitch = -(-rows * row // ALIGNMENT) * ALIGNMENT + ALIGNMENT
    shift = 0 if source.kind.aligned else 1
    numbers = torch.arange(tiles)
    # A column stage has one tile for each tensor.
    is_split = any(ref and ref.unit in ("element", *WITHIN_TILE) for _, ref, *_ in source.arguments)
    owners, starts = (numbers // 2, numbers % 2 * pitch) if is_split else (numbers, numbers * 0)
    made: dict[Any, Tensor] = {}
    for access, ref, dtype, _ in source.arguments:
        if access is Access.TILES:
            tensor = torch.stack(
                [owners, starts, numbers.flip(0), starts // pitch * rows], 1
            ).flatten()
        elif access is Access.ADDRESSES:
            tensor = numbers.flip(0) * 2 * pitch + shift
        elif dtype.is_floating_point:
            # Values that every dtype holds exactly, and that a logarithm or a power can take.
            steps = torch.randint(16, 120, (2 * pitch * tiles + groups,), generator=generator)
            tensor = (steps / 128).to(dtype)
        else:
            most = 100 if access is Access.MEMORY and dtype != torch.bool else min(2, groups)
            tensor = torch.randint(most, (2 * pitch * tiles,), generator=generator).to(dtype)
        made.setdefault((access, ref), tensor)
    return [made[argument.access, argument.ref] for argument in source.arguments]


def _places(first: Any, granule: int, offset: int, strides: Sequence[int], shape: Any) -> Tensor:
    places = torch.full((), offset)
    for size, stride in zip(shape, strides, strict=True):
        places = places.unsqueeze(-1) + torch.arange(size) * stride
    return places if first is None else places + granule * first.view(-1, *[1] * (len(shape) - 1))


def _load(memory: Tensor, *where: Any) -> Tensor:
    return memory[_places(*where)]


def _store(memory: Tensor, *where: Any) -> None:
    *where_to, value = where
    memory[_places(*where_to, value.shape)] = value  # type: ignore[call-arg]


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
