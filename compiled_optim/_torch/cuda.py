"""What torch does not offer of the CUDA driver: launching a cubin, and working beside a capture."""

import ctypes
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from ctypes import byref, c_void_p

import torch

from . import private

_NON_BLOCKING, _RELAXED = 1, 2
# Triton appends pointers to scratch memory, so far two, which these kernels leave unused.
_HIDDEN_PARAMETERS = 8
_beside = threading.local()
Launch = Callable[[], object]
# What is told of each kernel launch while a CPU rehearses a graph.
_rehearsal: ContextVar[Callable[[Launch], object] | None] = ContextVar("rehearsal", default=None)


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

    def __init__(self, cubin: bytes, name: str, threads: int, shared: int, device: torch.device):
        module, self._handle = c_void_p(), c_void_p()
        _call_on(device, "cuModuleLoadData", byref(module), cubin)
        _call_on(device, "cuModuleGetFunction", byref(self._handle), module, name.encode())
        self._device, self._block = device, (threads, 1, 1, shared)

    def bind(self, grid: Sequence[int], values: Sequence[int]) -> Callable[[], None]:
        """A call that launches it on the stream that is current by then."""
        cells = (ctypes.c_int64 * (len(values) + _HIDDEN_PARAMETERS))(*values)
        first = ctypes.addressof(cells)
        pointers = (c_void_p * len(cells))(*range(first, first + ctypes.sizeof(cells), 8))
        return functools.partial(self._launch, (self._handle, *grid, *self._block), pointers, cells)

    def _launch(self, shape: Sequence[object], pointers: object, cells: object) -> None:
        stream = c_void_p(private.raw_stream(self._device))
        _call_on(self._device, "cuLaunchKernel", *shape, stream, pointers, None)


def is_capturing(device: torch.device) -> bool:
    if _rehearsal.get() is not None:
        return True
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def is_any_capturing() -> bool:
    if _rehearsal.get() is not None:
        return True
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def refuse_capture(reason: str) -> None:
    if is_any_capturing():
        raise RuntimeError(
            f"{reason}, which cannot be dealt with during CUDA graph capture: "
            "call optimizer.prepare(), or take one ordinary step, before capturing"
        )


@contextmanager
def rehearsing(record: Callable[[Launch], object] | None) -> Iterator[None]:
    """Count as a capture on any device. `record` gets each launch, which no dispatch mode sees."""
    token = _rehearsal.set(record)
    try:
        yield
    finally:
        _rehearsal.reset(token)


def recorded(launch: Launch) -> Launch:
    """The same launch, of which a rehearsal that is under way when it runs is told."""

    def run() -> None:
        if (record := _rehearsal.get()) is None:
            launch()
        else:
            with rehearsing(None), private.without_modes():
                launch()
            record(launch)

    return run


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Not one of torch's pool, which may be the very stream that is being captured."""
    handle = c_void_p()
    _call_on(device, "cuStreamCreate", byref(handle), _NON_BLOCKING)
    return torch.cuda.ExternalStream(handle.value, device)


@contextmanager
def outside_capture(device: torch.device) -> Iterator[None]:
    """Do this work now and once, in ordinary memory, even while a graph is being captured."""
    if _rehearsal.get() is not None:
        with rehearsing(None), private.without_modes():
            try:
                _beside.capture = True
                yield
            finally:
                _beside.capture = False
        return
    if not is_capturing(device):
        yield
        return
    mode = ctypes.c_int(_RELAXED)
    _call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        side, _beside.capture = _side_stream(device), True
        with torch.cuda.stream(side):
            yield
        _call_on(device, "cuStreamSynchronize", c_void_p(side.cuda_stream))
    finally:
        _beside.capture = False
        _call("cuThreadExchangeStreamCaptureMode", byref(mode))


def is_beside_capture() -> bool:
    return getattr(_beside, "capture", False)
