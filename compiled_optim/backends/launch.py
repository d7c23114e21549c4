"""Makes a built entry callable, with neither Dynamo, Inductor nor Triton."""

import ctypes
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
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


class Kernel:
    """Inductor's code for one stage, on one device."""

    def __init__(self, entry: Entry, device: torch.device) -> None:
        self.entry = entry
        meta, binaries = entry
        if "library" in binaries:
            library = load_library(binaries["library"])
            named = [
                {name: _cpp_function(library, name, threaded) for name in meta["kernels"]}
                for threaded in (0, 1)
            ]
        else:
            launches = meta["kernels"].items()
            named = [{n: triton_function(n, at, binaries[n], device) for n, at in launches}] * 2

        def empty(size: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
            return torch.empty_strided(size, stride, dtype=dtype, device=device)

        helpers = {
            **dict.fromkeys(("empty_strided_cpu", "empty_strided_cuda"), empty),
            **dict.fromkeys(("copy_if_misaligned", "copy_misaligned"), lambda address: address),
            "reinterpret_tensor": private.reinterpret,
            "get_raw_stream": lambda index: None,
            "device": lambda **_: device,
            "aten": torch.ops.aten,
        }
        self._calls = [define(meta["call"], "call", **helpers, **kernels) for kernels in named]

    def bind(
        self, addresses: Sequence[int], sizes: Mapping[str, int], threaded: bool
    ) -> tuple[Callable[[list[Any]], object], list[Any]]:
        """What to call, and with what."""
        values: dict[Any, int] = {**dict(enumerate(addresses)), **sizes}  # type: ignore[dict-item]
        return self._calls[threaded], [values.get(name) for name in self.entry.meta["order"]]

    def place_of(self, argument: int) -> int:
        return int(self.entry.meta["order"].index(argument))


def _numbers(arguments: Sequence[Any]) -> list[int]:
    """Only the wrapper's own temporaries are tensors."""
    return [item if type(item) is int else item.data_ptr() for item in arguments]


def _cpp_function(library: ctypes.CDLL, name: str, threaded: int) -> Callable[..., None]:
    function = library[name]
    function.restype = None

    def call(*arguments: Any) -> None:
        if function.argtypes is None:
            function.argtypes = [ctypes.c_void_p] * (1 + len(arguments))
        function(threaded, *_numbers(arguments))

    return call


def triton_function(name: str, launch: Mapping[str, Any], cubin: bytes, on: torch.device) -> Any:
    counts = (launch[key] for key in ("parameters", "threads", "shared"))
    function = cuda.Function(cubin, name, *counts, on=on)  # type: ignore[call-arg,misc]
    arrange = define(launch["arrange"], "arrange")

    def run(*arguments: Any, stream: None) -> None:
        function.launch(*arrange(*_numbers(arguments)))

    return SimpleNamespace(run=run)
