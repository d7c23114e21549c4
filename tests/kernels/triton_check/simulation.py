"""Makes compiled steps on CPU tensors take CUDA's tiles and kernels."""

import contextlib
import gc
import os
from types import SimpleNamespace
from unittest import mock

import torch

from compiled_optim._torch import cuda
from compiled_optim.engine import native
from compiled_optim.kernels import launch, loader, store, target
from compiled_optim.kernels.build_queue import build_queue
from tests.kernels.triton_check.function import Function

_load = loader._load


@contextlib.contextmanager
def interpreted():
    """Yield a list of what is `Launched`. Only tensors made inside count as memory."""
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    # This fills the memory of `torch.empty` with NaN, which shows a read of what nothing wrote.
    torch.use_deterministic_algorithms(True)
    # Looking for live tensors then passes over all older objects.
    gc.freeze()
    try:
        with _recorded(is_interpreted=True) as launches:
            yield launches
    finally:
        gc.unfreeze()
        torch.use_deterministic_algorithms(was_deterministic)


@contextlib.contextmanager
def dry(architecture="90"):
    """The same with kernels that do nothing. Their grids are still checked."""
    with mock.patch.object(loader, "check"), _recorded(False, architecture) as launches:
        yield launches


@contextlib.contextmanager
def stubbed():
    """The engine's own launcher over a driver that does nothing, for timing the host."""
    nothing = SimpleNamespace(bind=lambda grid, values: lambda: None)
    with (
        _for_cuda(_load),
        mock.patch.object(loader, "check"),
        mock.patch.object(cuda, "Function", return_value=nothing),
    ):
        yield


def wait_for_tracker():
    """Otherwise it depends on timing which step is the first to use it."""
    native.request()
    build_queue.wait()
    native.poll()


@contextlib.contextmanager
def _recorded(is_interpreted, architecture="90"):
    launches = []

    def load(need):
        def stand_in(entry, device):
            function = Function(need.source, entry, launches, is_interpreted)
            with mock.patch.object(cuda, "Function", return_value=function):
                return launch.Kernel(entry, device)

        before = len(launches)
        with mock.patch.object(loader, "Kernel", stand_in):
            kernel = _load(need)
        del launches[before:]  # those of the engine's own check of a new kernel
        return kernel

    with _for_cuda(load, architecture):
        yield launches


@contextlib.contextmanager
def _for_cuda(load, architecture="90"):
    with (
        mock.patch.dict(os.environ, COMPILED_OPTIM_CACHE_DIR=str(store.location() / "simulated")),
        mock.patch.object(target, "target_of", lambda device: target.Target("cuda", architecture)),
        mock.patch.multiple(loader, _loaded={}, _by_key={}, _load=load),
        # Only a GPU may approve a kernel.
        mock.patch.object(store.Store, "conclude"),
    ):
        yield
