"""Builds of torch that lack what we use: its private symbols, or CUDA's driver."""

from unittest import mock

import pytest
import torch

from compiled_optim._torch import cuda
from tests.kernels.processes import python

WITHOUT_PRIVATE_SYMBOLS = """
import pkgutil, pytest, torch
from unittest import mock

torch.optim.SGD([torch.ones(1)])
with mock.patch.object(pkgutil, "resolve_name", side_effect=AttributeError):
    import compiled_optim as co
    [getattr(co, name) for name in co.__all__]

for ours, theirs in ((co.AdamW, torch.optim.AdamW), (co.SGD, torch.optim.SGD)):
    runs = [[torch.ones(3, requires_grad=True) for _ in range(2)] for _ in range(2)]
    with pytest.warns(UserWarning, match="runs eagerly.*lacks torch._foreach_copy_"):
        co.kernels.store.warn_once.cache_clear()
        for cls, params in zip((ours, theirs), runs):
            for p in params:
                p.grad = torch.arange(3.0)
            opt = cls(params, lr=0.1)
            opt.step(), opt.step()
    torch.testing.assert_close(*runs)
"""


@pytest.mark.slow
def test_a_torch_that_lacks_every_private_symbol_steps_eagerly(tmp_path):
    python("-c", WITHOUT_PRIVATE_SYMBOLS, store=tmp_path / "store")


def test_on_rocm_work_beside_a_capture_needs_no_cuda_driver(monkeypatch):
    calls = []
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(cuda, "is_capturing", lambda device: True)
    monkeypatch.setattr(cuda, "_driver", mock.Mock(side_effect=OSError("no libcuda.so.1")))
    monkeypatch.setattr(cuda, "_call_hip", lambda name, *_: calls.append(name))
    monkeypatch.setattr(cuda, "_side_stream", cuda._side_stream.__wrapped__)
    for name in ("device", "stream"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    monkeypatch.setattr(torch.cuda, "ExternalStream", lambda *_: mock.Mock(cuda_stream=1))
    with cuda.outside_capture(torch.device("cuda", 0)):
        calls.append("work")
    exchange, create = "hipThreadExchangeStreamCaptureMode", "hipStreamCreateWithFlags"
    assert calls == [exchange, create, "work", "hipStreamSynchronize", exchange]
