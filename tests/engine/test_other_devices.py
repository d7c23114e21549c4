"""A device that has no kernels and no float64, which the CPU plays here."""

import dataclasses

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import compiled_optim as co
from compiled_optim import devices
from compiled_optim.kernels.store import warn_once
from tests.support import SHAPES, Pair, make_grads, make_params
from tests.table import MAIN, over


@pytest.fixture
def other_device(monkeypatch, streams):
    monkeypatch.delitem(devices.KINDS, "cpu")
    monkeypatch.setattr(devices, "OTHER", dataclasses.replace(devices.OTHER, large=1024))
    warn_once.cache_clear()


class NoFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        dtypes = {leaf.dtype for leaf in tree_leaves(result) if torch.is_tensor(leaf)}
        assert torch.float64 not in dtypes, func
        return result


@over([config for config in MAIN if not config.foreign])
@pytest.mark.usefixtures("other_device")
def test_a_device_without_a_record_steps_eagerly_in_float32(config):
    params = make_params([*SHAPES, (5, 3), (37, 33)], torch.float32)
    addresses = [p.data_ptr() for p in params]
    options = {"ns_dtype": torch.float32} if config.optimizer.endswith("Muon") else {}
    pair = Pair(config, params, tolerance=2e-4, **options)
    pair.run(range(3))
    grads = make_grads(params, 3)
    if not config.in_backward:
        with NoFloat64():
            config.step(pair.ours, params, grads)
    assert [p.data_ptr() for p in params] == addresses


@pytest.mark.usefixtures("other_device")
def test_explain_and_a_warning_say_why_and_compile_true_is_refused():
    with pytest.warns(UserWarning, match="only for the CPU and for CUDA"):
        text = co.AdamW(make_params(dtype=torch.float32)).explain()
    assert text.startswith("AdamW runs eagerly: there are kernels only for the CPU and for CUDA")
    with pytest.raises(RuntimeError, match="cannot compile: there are kernels only"):
        co.AdamW(make_params(dtype=torch.float32), compile=True).prepare()
