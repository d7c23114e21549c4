"""What torch does not offer of the CUDA driver: launching a cubin, and working beside a capture."""

import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from ctypes import byref, c_void_p
from typing import NoReturn

import torch

from . import private

_NON_BLOCKING, _RELAXED = 1, 2
# Triton appends pointers to scratch memory, so far two, which these kernels leave unused.
_HIDDEN_PARAMETERS = 8


class _Beside(threading.local):
    """Whether this thread is inside `outside_capture` while a capture is under way."""

    capture = False


_beside = _Beside()
Launch = Callable[[], object]
# What is told of each kernel launch while a CPU rehearses a graph.
_rehearsal: ContextVar[Callable[[Launch], object] | None] = ContextVar("rehearsal", default=None)


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    if code := getattr(_driver(), name)(*arguments):
        _raise(name, code)


def _raise(name: str, code: int) -> NoReturn:
    text = ctypes.c_char_p()
    _driver().cuGetErrorString(code, byref(text))
    raise RuntimeError(f"CUDA error in {name}: {(text.value or b'unknown').decode()}")


def _call_hip(name: str, *arguments: object) -> None:
    """ROCm has no CUDA driver. Its runtime is among the libraries that torch has loaded."""
    if code := getattr(ctypes.CDLL(torch._C.__file__), name)(*arguments):
        raise RuntimeError(f"HIP error {code} in {name}")


@functools.cache
def _context(device: torch.device) -> c_void_p:
    handle = ctypes.c_int()
    context = c_void_p()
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
        module = c_void_p()
        self._handle = c_void_p()
        _call_on(device, "cuModuleLoadData", byref(module), cubin)
        _call_on(device, "cuModuleGetFunction", byref(self._handle), module, name.encode())
        self._device = device
        self._block = (threads, 1, 1, shared)

    def bind(self, grid: Sequence[int], values: Sequence[int]) -> Callable[[], None]:
        """A call that launches it on the stream that is current by then."""
        cells = (ctypes.c_int64 * (len(values) + _HIDDEN_PARAMETERS))(*values)
        first = ctypes.addressof(cells)
        pointers = (c_void_p * len(cells))(*range(first, first + ctypes.sizeof(cells), 8))
        shape = (self._handle, *grid, *self._block)
        return functools.partial(_Launcher(self._device, shape, pointers, cells).launch)


class _Launcher:
    """Its arguments are made once, since making them costs the host more than the launch."""

    def __init__(
        self, device: torch.device, shape: Sequence[object], pointers: object, cells: object
    ) -> None:
        self._device = device
        self._cells = cells
        self._context = _context(device).value
        self._stream = c_void_p()
        self._current = c_void_p()
        self._arguments = (*shape, self._stream, pointers, None)
        self._find_stream = functools.partial(torch._C._cuda_getCurrentRawStream, device.index)
        self._find_context = functools.partial(_driver().cuCtxGetCurrent, byref(self._current))
        self._launch = functools.partial(_driver().cuLaunchKernel, *self._arguments)

    def launch(self) -> None:
        self._stream.value = self._find_stream()
        self._find_context()
        if self._current.value != self._context:
            _call_on(self._device, "cuLaunchKernel", *self._arguments)
        elif code := self._launch():
            _raise("cuLaunchKernel", code)


def capture_check(devices: Iterable[torch.device]) -> Callable[[], bool]:
    """`is_capturing` for any of these, in a form that is quick enough for every step."""
    if all(device.type != "cuda" for device in devices):
        return lambda: _rehearsal.get() is not None
    is_stream_capturing = torch._C._cuda_isCurrentStreamCapturing
    return lambda: is_stream_capturing() or _rehearsal.get() is not None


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
    """The same launch, which also reports itself to any rehearsal that is under way."""

    def run() -> None:
        if (record := _rehearsal.get()) is None:
            launch()
        else:
            with rehearsing(None), private.without_modes():
                launch()
            record(launch)

    return run


def new_stream(device: torch.device) -> torch.cuda.Stream:
    """Not one of torch's pool, which may be the very stream that is being captured."""
    handle = c_void_p()
    if torch.version.hip:
        with torch.cuda.device(device):
            _call_hip("hipStreamCreateWithFlags", byref(handle), _NON_BLOCKING)
    else:
        _call_on(device, "cuStreamCreate", byref(handle), _NON_BLOCKING)
    return torch.cuda.ExternalStream(handle.value, device)


_side_stream = functools.cache(new_stream)


def _exchange_capture_mode(mode: ctypes.c_int) -> None:
    if torch.version.hip:
        _call_hip("hipThreadExchangeStreamCaptureMode", byref(mode))
    else:
        _call("cuThreadExchangeStreamCaptureMode", byref(mode))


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
    if device.type != "cuda" or not is_capturing(device):
        yield
        return
    mode = ctypes.c_int(_RELAXED)
    _exchange_capture_mode(mode)
    try:
        side = _side_stream(device)
        _beside.capture = True
        with torch.cuda.stream(side):
            yield
        _wait_for(side)
    finally:
        _beside.capture = False
        _exchange_capture_mode(mode)


def _wait_for(stream: torch.cuda.Stream) -> None:
    """Not by torch's method, since its debug mode would report this as a step that waits."""
    if torch.version.hip:
        _call_hip("hipStreamSynchronize", c_void_p(stream.cuda_stream))
    else:
        _call_on(stream.device, "cuStreamSynchronize", c_void_p(stream.cuda_stream))


def is_beside_capture() -> bool:
    return _beside.capture
