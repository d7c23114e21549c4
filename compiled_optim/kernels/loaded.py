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


def order(needs: Collection[KernelSpec], label: str) -> list[str]:
    """Start building whatever is missing, and return the keys to wait for."""
    keys = {need.key(): need for need in needs if need not in _loaded}
    missing = {key: need for key, need in keys.items() if (key, need.device) not in _by_key}
    for key, (source, device) in missing.items():
        build_queue.submit(key, source, target.target_of(device), label)
    return list(missing)


def load(needs: Collection[KernelSpec], label: str) -> list[Kernel]:
    """Wait for the kernels. Raises CompileError, whatever the cause of a failure."""
    try:
        while not build_queue.wait(order(needs, label)):
            pass
        with _lock:
            return [_loaded.get(need) or _loaded.setdefault(need, _load(need)) for need in needs]
    except (CompileError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise CompileError(f"{type(error).__name__}: {error}") from error


def _load(need: KernelSpec) -> Kernel:
    key, (source, device) = need.key(), need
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
