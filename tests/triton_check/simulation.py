"""Makes compiled steps on CPU tensors take CUDA's tiles and kernels."""

import contextlib
import gc
import os
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch

from compiled_optim._torch import cuda
from compiled_optim.backends import kernels, launch, store, target
from compiled_optim.backends.orders import orders
from compiled_optim.runtime import native
from tests.triton_check.function import Function

_load = kernels._load


@contextlib.contextmanager
def interpreted():
    """Yield a list of the `Function` of each launch. Only tensors made inside count as memory."""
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
def dry():
    """The same with kernels that do nothing. Their grids and parameters are still checked."""
    with mock.patch.object(kernels, "check"), _recorded(is_interpreted=False) as launches:
        yield launches


@contextlib.contextmanager
def stubbed():
    """The engine's own launcher over a driver that does nothing, for timing the host."""
    nothing = SimpleNamespace(bind=lambda grid, values: lambda: None)
    with (
        _for_cuda(_load),
        mock.patch.object(kernels, "check"),
        mock.patch.object(cuda, "Function", return_value=nothing),
    ):
        yield


def wait_for_tracker():
    """Otherwise it depends on timing which step is the first to use it."""
    native.order()
    orders.wait()
    native.poll()


@contextlib.contextmanager
def _recorded(is_interpreted):
    launches = []

    def load(need):
        def triton_binder(name, how, cubin, device):
            function = Function(name, how, need.source.kind, is_interpreted)

            def run(arguments):
                launches.append(function)
                function.run(*arguments)

            return lambda arguments, threaded: partial(run, arguments)

        before = len(launches)
        with mock.patch.object(launch, "triton_binder", triton_binder):
            kernel = _load(need)
        del launches[before:]  # those of the engine's own check of a new kernel
        return kernel

    with _for_cuda(load):
        yield launches


@contextlib.contextmanager
def _for_cuda(load):
    with (
        mock.patch.dict(os.environ, COMPILED_OPTIM_CACHE_DIR=str(store.location() / "simulated")),
        mock.patch.object(target, "target_of", lambda device: target.Target("cuda", "90")),
        mock.patch.multiple(kernels, _loaded={}, _by_key={}, _load=load),
        # Only a GPU may approve a kernel.
        mock.patch.object(store.Store, "conclude"),
    ):
        yield
