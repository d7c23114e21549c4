"""What torch does not offer of the CUDA driver: launching a cubin, and working beside a capture."""

import ctypes
import functools
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_void_p

import torch

from . import private

_NON_BLOCKING, _RELAXED = 1, 2
# Triton appends pointers to scratch memory, which these kernels leave unused.
_HIDDEN_PARAMETERS = 2


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    if code := getattr(_driver(), name)(*arguments):
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(code, byref(text))
        raise RuntimeError(f"CUDA error in {name}: {(text.value or b'unknown').decode()}")


@functools.cache
def _context(device: torch.device) -> c_void_p:
    handle, context = ctypes.c_int(), c_void_p()
    _call("cuDeviceGet", byref(handle), device.index)
    _call("cuDevicePrimaryCtxRetain", byref(context), handle)
    return context


def _call_on(device: torch.device, name: str, *arguments: object) -> None:
    _call("cuCtxPushCurrent_v2", _context(device))
    try:
        _call(name, *arguments)
    finally:
        _call("cuCtxPopCurrent_v2", None)


class Function:
    """A kernel on one device. Its parameters are addresses and sizes."""

    def __init__(
        self, cubin: bytes, name: str, parameters: int, threads: int, shared: int, on: torch.device
    ) -> None:
        module, self._handle = c_void_p(), c_void_p()
        _call_on(on, "cuModuleLoadData", byref(module), cubin)
        _call_on(on, "cuModuleGetFunction", byref(self._handle), module, name.encode())
        self._device, self._block, self._lock = on, (threads, 1, 1, shared), threading.Lock()
        count = parameters + _HIDDEN_PARAMETERS
        self._cells = (ctypes.c_int64 * count)()
        first = ctypes.addressof(self._cells)
        self._pointers = (c_void_p * count)(*range(first, first + 8 * count, 8))

    def launch(self, grid: Sequence[int], values: Sequence[int]) -> None:
        stream = c_void_p(private.raw_stream(self._device))
        with self._lock:
            self._cells[: len(values)] = list(values)
            arguments = (self._handle, *grid, *self._block, stream, self._pointers, None)
            _call_on(self._device, "cuLaunchKernel", *arguments)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Not one of torch's pool, which may be the very stream that is being captured."""
    handle = c_void_p()
    _call_on(device, "cuStreamCreate", byref(handle), _NON_BLOCKING)
    return torch.cuda.ExternalStream(handle.value, device)


@contextmanager
def outside_capture(device: torch.device) -> Iterator[None]:
    """Do this work now and once, in ordinary memory, even while a graph is being captured."""
    if not (device.type == "cuda" and is_capturing(device)):
        yield
        return
    mode = ctypes.c_int(_RELAXED)
    _call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        side = _side_stream(device)
        with torch.cuda.stream(side):
            yield
        _call_on(device, "cuStreamSynchronize", c_void_p(side.cuda_stream))
    finally:
        _call("cuThreadExchangeStreamCaptureMode", byref(mode))
