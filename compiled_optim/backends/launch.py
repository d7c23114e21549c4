"""Makes a built entry callable, with neither Dynamo, Inductor nor Triton."""

import ctypes
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import FunctionType, SimpleNamespace
from typing import Any

import torch

from .._torch import cuda, private
from .source import define
from .store import Entry


def load_library(binary: bytes, kind: type[ctypes.CDLL] = ctypes.CDLL) -> ctypes.CDLL:
    """Load from a copy, since a mapped file that is later truncated kills the process."""
    if hasattr(os, "memfd_create"):
        # This works where TMPDIR is read-only or noexec. It stays open to keep its name unique.
        with open(descriptor := os.memfd_create("kernel"), "wb", closefd=False) as file:
            file.write(binary)
        return kind(f"/proc/self/fd/{descriptor}")
    with tempfile.NamedTemporaryFile(buffering=0) as copy:
        copy.write(binary)
        return kind(copy.name)


Launch = Callable[[], object]
# A launch keeps temporaries up to this many bytes. Larger ones are allocated at every call.
_KEPT_BYTES = 2**20


class Kernel:
    """Inductor's code for one stage, on one device."""

    def __init__(self, entry: Entry, device: torch.device) -> None:
        self.entry, self._device = entry, device
        meta, binaries = entry
        if "library" in binaries:
            library = load_library(binaries["library"])
            self._binders = {name: partial(_bind_cpp, library[name]) for name in meta["kernels"]}
        else:
            launches = meta["kernels"].items()
            self._binders = {n: triton_binder(n, how, binaries[n], device) for n, how in launches}
        self._wrapper = define(meta["call"], "call")
        self._calls_aten = "aten." in meta["call"]

    def bind(
        self, addresses: Sequence[int], sizes: Mapping[str, int], threaded: bool
    ) -> list[Launch]:
        """The calls to make, in order. Inductor's wrapper runs now, unless it must each time."""
        values: dict[Any, int] = {**dict(enumerate(addresses)), **sizes}  # type: ignore[dict-item]
        run = partial(self._run, [values.get(name) for name in self.entry.meta["order"]], threaded)
        launches: list[Launch] = []
        if not self._calls_aten:
            temporaries = run(launches.append)
            if sum(tensor.nbytes for tensor in temporaries) <= _KEPT_BYTES:
                vars(launches[0])["temporaries"] = temporaries
                return launches
        return [partial(run, lambda launch: launch())]

    def _run(self, arguments: list[Any], threaded: bool, emit: Callable[..., object]) -> list[Any]:
        temporaries = []

        def empty(size: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
            temporaries.append(torch.empty_strided(size, stride, dtype=dtype, device=self._device))
            return temporaries[-1]

        def stand_in(binder: Callable[..., Launch]) -> Any:
            def call(*items: Any, stream: None = None) -> None:
                emit(binder([i if type(i) is int else i.data_ptr() for i in items], threaded))

            return SimpleNamespace(run=call) if "library" not in self.entry.binaries else call

        names = {
            **self._wrapper.__globals__,
            **{name: stand_in(binder) for name, binder in self._binders.items()},
            **dict.fromkeys(("empty_strided_cpu", "empty_strided_cuda"), empty),
            **dict.fromkeys(("copy_if_misaligned", "copy_misaligned"), lambda address: address),
            "reinterpret_tensor": private.reinterpret,
            "get_raw_stream": lambda index: None,
            "device": lambda **_: self._device,
            "aten": torch.ops.aten,
        }
        FunctionType(self._wrapper.__code__, names)(arguments)
        return temporaries


def _bind_cpp(function: Any, numbers: Sequence[int], threaded: bool) -> Launch:
    return partial(function, (ctypes.c_int64 * (1 + len(numbers)))(threaded, *numbers))


def triton_binder(name: str, how: Mapping[str, Any], cubin: bytes, device: torch.device) -> Any:
    function = cuda.Function(cubin, name, how["threads"], how["shared"], device)
    arrange = define(how["arrange"], "arrange")
    return lambda numbers, threaded: function.bind(*arrange(*numbers))
