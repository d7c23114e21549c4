"""Makes a built entry callable, with neither Dynamo, Inductor nor Triton."""

import ctypes
import os
import tempfile
from collections.abc import Callable, Sequence
from functools import partial

import torch

from compiled_optim._torch import cuda

from .store import Entry

Launch = Callable[[], object]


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
        self.entry, self._device = entry, device
        meta, binaries = entry
        if "library" in binaries:
            self._library = load_library(binaries["library"])
        else:
            block = meta["threads"], meta["shared"]
            self._function = cuda.Function(binaries["cubin"], meta["name"], *block, device)

    def bind(self, addresses: Sequence[int], tiles: int, is_threaded: bool) -> Launch:
        """A call that runs all tiles. `addresses` are those of the source's parameters."""
        if "library" in self.entry.binaries:
            cells = (ctypes.c_int64 * len(addresses))(*addresses)
            numbers = map(ctypes.c_int64, (tiles, is_threaded))
            return partial(self._library.launch, *numbers, cells)
        size = tiles * self.entry.meta["scratch"]
        scratch = torch.empty(size, dtype=torch.uint8, device=self._device)
        launch = self._function.bind((tiles, 1, 1), [*addresses, scratch.data_ptr()])
        vars(launch)["scratch"] = scratch
        return launch
