"""Flat buffers, and the tensors that are cut from them."""

import itertools
import math
import mmap
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch import cuda, private
from ..devices import kind_of

_LINE = 64
_HUGE_PAGE = 2**21
_BUFFER = "_flat_buffer"


class Layout(NamedTuple):
    """A dense arrangement of elements."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def contiguous(cls, shape: Sequence[int]) -> "Layout":
        strides = (math.prod(max(n, 1) for n in shape[dim + 1 :]) for dim in range(len(shape)))
        return cls(tuple(shape), tuple(strides))

    def describes(self, tensor: Tensor) -> bool:
        strides = tensor.stride()
        return tensor.shape == self.shape and (
            strides == self.strides
            or all(n < 2 or a == b for n, a, b in zip(*self, strides, strict=True))
        )


def zeros(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    size = count * dtype.itemsize
    if device.type != "cpu" or size < _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.zeros(count, dtype=dtype, device=device)
    # Huge pages spare a streaming kernel most of its TLB misses. Untouched slack costs nothing.
    pages = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    offset = -torch.frombuffer(pages, dtype=torch.uint8).data_ptr() % _HUGE_PAGE
    try:
        pages.madvise(mmap.MADV_HUGEPAGE, offset, size)
    except OSError:  # a kernel built without them
        return torch.zeros(count, dtype=dtype, device=device)
    # A new page that is read before it is written faults twice.
    return torch.frombuffer(pages, dtype=dtype, count=count, offset=offset).zero_()


def zeros_like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    strides = torch.empty_like(tensor, device="meta").stride()
    return zeros(tensor.numel(), dtype, tensor.device).as_strided(tensor.shape, strides)


def allocate(layouts: Sequence[Layout], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """Zeros. The small ones lie in one buffer, each from the start of a cache line.

    Each has a storage of its own, so that saving it writes only its own bytes.
    """
    counts = [math.prod(layout.shape) for layout in layouts]
    # Single numbers are never loaded as vectors, and a row of them should be dense.
    line = _LINE // dtype.itemsize if any(layout.shape for layout in layouts) else 1
    lengths = [round_up(count, line) * (count < kind_of(device).large) for count in counts]
    *starts, total = itertools.accumulate(lengths, initial=0)
    buffer = zeros(total, dtype, device)
    whole, tensors = buffer.untyped_storage(), []
    for layout, count, length, start in zip(layouts, counts, lengths, starts, strict=True):
        if length:
            storage = whole[start * dtype.itemsize : (start + count) * dtype.itemsize]
            setattr(storage, _BUFFER, buffer)
            tensors.append(buffer.new_empty(0).set_(storage, 0, *layout))
        else:
            tensors.append(zeros(count, dtype, device).as_strided(*layout).detach())
    return tensors


def rows_in(buffer: Tensor, count: int, length: int) -> Tensor:
    """The start of `buffer` as a matrix, whose rows count as tensors in one flat buffer."""
    rows = buffer.new_empty(0).set_(buffer.untyped_storage()[:], 0, (count, length), (length, 1))
    setattr(rows.untyped_storage(), _BUFFER, buffer)
    return rows


def distances(tensors: Sequence[Tensor]) -> list[int]:
    """The bytes from each tensor to the next, or 0 unless both lie in one flat buffer."""
    return [
        max(after.data_ptr() - before.data_ptr(), 0) if a is b and a is not None else 0
        for (before, a), (after, b) in itertools.pairwise((t, _buffer_of(t)) for t in tensors)
    ]


def _buffer_of(tensor: Tensor) -> Any:
    buffer: Any = getattr(tensor.untyped_storage(), _BUFFER, None)
    # `share_memory_` gives a storage other memory, and leaves its attributes.
    is_inside = buffer is not None and 0 <= tensor.data_ptr() - buffer.data_ptr() < buffer.nbytes
    return buffer if is_inside and buffer.dtype == tensor.dtype else None


def stacked(tensors: Sequence[Tensor], shape: Sequence[int]) -> Tensor | None:
    """One view of dense tensors, each read as `shape`, if they lie evenly spaced in a buffer."""
    first, strides = tensors[0], Layout.contiguous(shape).strides
    if len(tensors) == 1:
        return first.detach().as_strided((1, *shape), (first.numel(), *strides))
    distance, *others = set(distances(tensors))
    if others or not distance:
        return None
    buffer = _buffer_of(first)
    offset, pitch = (n // first.itemsize for n in (first.data_ptr() - buffer.data_ptr(), distance))
    return buffer.as_strided((len(tensors), *shape), (pitch, *strides), offset)


def why_unmovable(tensor: Tensor) -> str | None:
    """Who else depends on where the tensor's memory is."""
    storage = tensor.untyped_storage()
    if tensor.numel() >= kind_of(tensor.device).large:
        return "it is large"
    if tensor.is_cpu and storage.is_shared():
        return "it is in shared memory"
    if storage.nbytes() != tensor.nbytes or not private.is_sole_user(tensor):
        return "another tensor or a CUDA graph shares its memory"
    if not storage.resizable() and not hasattr(storage, _BUFFER):
        return "its memory belongs to a file or another library"
    return "it was made in inference mode" if tensor.is_inference() else None


def move(tensor: Tensor, buffer: Tensor) -> None:
    """Give the very tensor other memory, so that whoever holds it follows."""
    buffer.copy_(as_real(tensor.detach()))
    tensor.data = torch.view_as_complex(buffer) if tensor.is_complex() else buffer


def upload(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Put host values on the device without waiting for it, and never as part of a graph."""
    host = torch.as_tensor(values, dtype=dtype, device="cpu")
    with cuda.outside_capture(device):
        # A copy from pageable memory may wait for its stream, which beside a capture is idle.
        is_pinned = device.type == "cuda" and not cuda.is_beside_capture()
        return (host.pin_memory() if is_pinned else host).to(device, non_blocking=True)


def overwrite(target: Tensor, values: Any) -> None:
    """As `upload`, into memory that kernels already know."""
    host = torch.as_tensor(values, dtype=target.dtype, device="cpu")
    # A fresh pinned block each time: torch reuses none until its copy has run.
    target.copy_(host.pin_memory() if target.is_cuda else host, non_blocking=True)


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def is_dense(tensor: Tensor) -> bool:
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.is_contiguous() or tensor.permute(order).is_contiguous()


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
