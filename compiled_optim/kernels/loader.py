"""The kernels that this process has loaded."""

import threading
from collections.abc import Collection
from typing import NamedTuple

import torch

from compiled_optim._torch import cuda, private

from . import target
from .build_queue import CompileError, build_queue
from .check import check
from .launch import Kernel
from .source import Source
from .store import Store


class KernelSpec(NamedTuple):
    source: Source
    device: torch.device

    def key(self) -> str:
        return target.key_of(target.target_of(self.device), self.source)


_loaded: dict[KernelSpec, Kernel] = {}
_by_key: dict[tuple[str, torch.device], Kernel] = {}
_lock = threading.RLock()


def kernel_count() -> int:
    """The number of Inductor's kernels that this process has loaded."""
    return len(_by_key)


def start_building(specs: Collection[KernelSpec], label: str) -> list[str]:
    """Start building whatever is missing, and return the keys to wait for."""
    by_key = {spec.key(): spec for spec in specs if spec not in _loaded}
    missing = {key: spec for key, spec in by_key.items() if (key, spec.device) not in _by_key}
    for key, spec in missing.items():
        build_queue.submit(key, spec.source, target.target_of(spec.device), label)
    return list(missing)


def load(specs: Collection[KernelSpec], label: str) -> list[Kernel]:
    """Wait for the kernels. Raises CompileError, whatever the cause of a failure."""
    try:
        while not build_queue.wait(start_building(specs, label)):
            pass  # another thread has cancelled a build, so it is started again
        with _lock:
            for spec in specs:
                if spec not in _loaded:
                    _loaded[spec] = _load(spec)
            return [_loaded[spec] for spec in specs]
    except (CompileError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise CompileError(f"{type(error).__name__}: {error}") from error


def _load(spec: KernelSpec) -> Kernel:
    key = spec.key()
    source, device = spec
    if (key, device) not in _by_key:
        entry, is_checked = build_queue.take(key)
        with private.undisturbed(), cuda.outside_capture(device):
            try:
                kernel = Kernel(entry, device)  # a driver may reject its code
                if not is_checked:
                    check(kernel, source, device)
                    Store.open().conclude(key, passed=True)
            except (NameError, RuntimeError):
                Store.open().conclude(key, passed=False)
                build_queue.forget(key)
                raise
        _by_key[key, device] = kernel
    return _by_key[key, device]
