"""Allocating buffers, and sharing parts of them as tensors that stand alone."""

import mmap
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import private

_HUGE_PAGE = 2**21
_OURS = "_is_flat_buffer"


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
    return torch.frombuffer(pages, dtype=dtype, count=count, offset=offset)


def zeros_like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    strides = torch.empty_like(tensor, device="meta").stride()
    return window(zeros(tensor.numel(), dtype, tensor.device), 0, tensor.shape, strides)


def upload(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Put host values on the device without waiting for it."""
    host = torch.as_tensor(values, dtype=dtype, device="cpu")
    # A fresh pinned block each time: torch reuses none until its copy has run.
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def window(buffer: Tensor, start: int, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    return buffer.as_strided(shape, strides, buffer.storage_offset() + start)


def fills_storage(tensor: Tensor) -> bool:
    return tensor.untyped_storage().nbytes() == tensor.nbytes


def stand_alone(dense: Tensor) -> Tensor:
    """The same memory under a storage of its own, so that saving it writes only its own bytes."""
    if dense.numel() == 0:
        return torch.empty_like(dense)
    storage, start = dense.untyped_storage(), dense.storage_offset() * dense.itemsize
    if not fills_storage(dense):
        storage = storage[start : start + dense.nbytes]
    setattr(storage, _OURS, True)
    return dense.new_empty(0).set_(storage, 0, dense.shape, dense.stride())


def why_unmovable(param: Tensor) -> str | None:
    """Who else depends on where the parameter's memory is."""
    storage = param.untyped_storage()
    if param.device.type == "cpu" and storage.is_shared():
        return "it is in shared memory"
    if not fills_storage(param) or not private.is_sole_user(param):
        return "another tensor or optimizer shares its memory"
    if not storage.resizable() and not hasattr(storage, _OURS):
        return "its memory belongs to a file or another library"
    return None


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def copy_pairs(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Copy each (target, source) pair, on CUDA in few launches."""
    if pairs:
        targets, sources = zip(*pairs, strict=True)
        private.copy_each(targets, sources)
