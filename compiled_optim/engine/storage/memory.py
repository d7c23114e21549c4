"""Flat buffers, and the tensors that are cut from them."""

import itertools
import math
import mmap
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compiled_optim._torch import cuda, private
from compiled_optim.devices import kind_of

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


def allocate(
    layouts: Sequence[Layout],
    dtype: torch.dtype,
    device: torch.device,
    as_views: bool = False,
    large_too: bool = False,
) -> list[Tensor]:
    """Zeros. The small ones lie in one buffer, each from the start of a cache line.

    Each has a slice of its storage, so that saving it writes only its own bytes. `record_stream`
    ignores such slices. So on a device with streams each has memory of its own instead, unless
    `as_views` or `large_too` asks for one buffer, of which they are then views.
    """
    if kind_of(device).has_streams:
        as_views = as_views or large_too
        if not as_views:
            return [_zeros_in(layout, dtype, device) for layout in layouts]
    counts = [math.prod(layout.shape) for layout in layouts]
    # Single numbers are never loaded as vectors, and a row of them should be dense.
    line = _LINE // dtype.itemsize if any(layout.shape for layout in layouts) else 1
    large = kind_of(device).large
    lengths = [round_up(count, line) * (large_too or count < large) for count in counts]
    *starts, total = itertools.accumulate(lengths, initial=0)
    buffer = zeros(total, dtype, device)
    whole, tensors = buffer.untyped_storage(), []
    for layout, count, length, start in zip(layouts, counts, lengths, starts, strict=True):
        if not length:
            tensors.append(_zeros_in(layout, dtype, device))
        elif as_views:
            tensors.append(buffer.new_empty(0).set_(whole, start, *layout))
        else:
            storage = whole[start * dtype.itemsize : (start + count) * dtype.itemsize]
            setattr(storage, _BUFFER, buffer)
            tensors.append(buffer.new_empty(0).set_(storage, 0, *layout))
    return tensors


def _zeros_in(layout: Layout, dtype: torch.dtype, device: torch.device) -> Tensor:
    return zeros(math.prod(layout.shape), dtype, device).as_strided(*layout).detach()


def distance(before: Tensor, after: Tensor) -> int:
    """The bytes from one tensor to the next, or 0 unless both lie in one buffer."""
    is_together = _buffer_of(before).untyped_storage() is _buffer_of(after).untyped_storage()
    return max(after.data_ptr() - before.data_ptr(), 0) if is_together else 0


def _buffer_of(tensor: Tensor) -> Tensor:
    buffer: Any = getattr(tensor.untyped_storage(), _BUFFER, None)
    # `share_memory_` gives a storage other memory, and leaves its attributes.
    is_inside = buffer is not None and 0 <= tensor.data_ptr() - buffer.data_ptr() < buffer.nbytes
    return buffer if is_inside and buffer.dtype == tensor.dtype else tensor


def stacked(tensors: Sequence[Tensor], shape: Sequence[int]) -> Tensor | None:
    """One view of dense tensors, each read as `shape`, if they lie evenly spaced in a buffer."""
    first, strides = tensors[0], Layout.contiguous(shape).strides
    if len(tensors) == 1:
        return first.detach().as_strided((1, *shape), (first.numel(), *strides))
    pitch, *others = set(map(distance, tensors, tensors[1:]))
    if others or not pitch:
        return None
    buffer, size = _buffer_of(first), first.itemsize
    offset = buffer.storage_offset() + (first.data_ptr() - buffer.data_ptr()) // size
    return buffer.detach().as_strided((len(tensors), *shape), (pitch // size, *strides), offset)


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


def move(tensors: Sequence[Tensor], buffers: Sequence[Tensor]) -> None:
    """Give the very tensors other memory, so that whoever holds them follows."""
    for tensor, buffer in zip(tensors, buffers, strict=True):
        buffer.copy_(as_real(tensor.detach()))
    if buffers:
        finish_copies(buffers[0].device)
    for tensor, buffer in zip(tensors, buffers, strict=True):
        tensor.data = torch.view_as_complex(buffer) if tensor.is_complex() else buffer


def finish_copies(device: torch.device) -> None:
    """Their sources' memory goes back to the stream that it came from, which may be another."""
    if kind_of(device).has_streams:
        torch.accelerator.current_stream(device).record_event().synchronize()


def upload(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Put host values on the device without waiting for it, and never as part of a graph."""
    host, pins = torch.as_tensor(values, dtype=dtype, device="cpu"), kind_of(device).pins_memory
    with cuda.outside_capture(device):
        # A copy from pageable memory may wait for its stream, which beside a capture is idle.
        host = host.pin_memory() if pins and not cuda.is_beside_capture() else host
        return host.to(device, non_blocking=pins)


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def is_dense(tensor: Tensor) -> bool:
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.is_contiguous() or tensor.permute(order).is_contiguous()


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
