"""What other devices need, tried on a CPU that is given their record."""

import dataclasses
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import compiled_optim as co
from compiled_optim import devices
from compiled_optim._torch import cuda
from compiled_optim.engine.runner import Runner
from compiled_optim.kernels.store import warn_once
from tests.engine.models import loss_of, make_model, train
from tests.kernels.processes import python
from tests.support import (
    SHAPES,
    Pair,
    assert_identical,
    make_grads,
    make_params,
    run_steps,
    snapshot,
)
from tests.table import MAIN, over, set_grads

pytestmark = pytest.mark.xdist_group("Adam")


class Streams:
    """Stands in for torch.accelerator, and notes all waiting."""

    def __init__(self):
        self.log, self.current = [], self.named("default")

    def named(self, name):
        event = mock.Mock(synchronize=lambda: self.log.append(f"host waits for {name}"))
        stream = mock.Mock(record_event=lambda: event, label=name)
        stream.wait_stream = lambda other: self.log.append(f"{name} waits for {other.label}")
        return stream


@pytest.fixture
def streams(monkeypatch):
    streams = Streams()
    monkeypatch.setattr(devices.CPU, "has_streams", True)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda device: streams.current)
    return streams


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


def test_where_there_are_streams_each_state_tensor_has_memory_of_its_own(streams):
    """`record_stream` ignores a slice of a storage, and saving a view saves all of its buffer."""
    params = make_params([(4, 4)] * 3, torch.float32)
    opt = co.AdamW(params, compile=False)
    set_grads(params, make_grads(params, 0))
    opt.step()
    state = [tensor for entry in opt.state.values() for tensor in entry.values()]
    assert len(state) == 9
    for tensor in state:
        assert tensor.untyped_storage().resizable()
        assert tensor.untyped_storage().nbytes() == tensor.nbytes


@over(["adamw", "adafactor"])
@pytest.mark.parametrize("options", [{}, {"state_bits": 8}], ids=str)
def test_eager_steps_still_take_equal_tensors_together_there(config, options, request):
    def run():
        params = make_params([(4, 128)] * 3 + [(7,)] * 2, torch.float32)
        opt = config.build(params, False, **options)
        run_steps(config, opt, params, range(3))
        cohorts = opt._engine.planner.plan.cohorts
        return snapshot(opt), [len(cohort.passes._pieces) for cohort in cohorts]

    flat, pieces = run()
    request.getfixturevalue("streams")
    apart, pieces_there = run()
    assert_identical(apart, flat)
    assert pieces_there == pieces


@pytest.mark.parametrize("compile", [False, True, "background"])
def test_by_default_no_weight_moves_where_there_are_streams_or_kernels(compile, request):
    if not compile:
        request.getfixturevalue("streams")
    runs = []
    for flatten in (None, True):
        params = make_params([(4, 4)] * 3 + [()] * 2, torch.float32)
        addresses = [p.data_ptr() for p in params]
        opt = co.AdamW(params, compile=compile, flatten=flatten)
        opt.prepare()
        for step in range(2):
            set_grads(params, make_grads(params, step))
            opt.step()
        assert ([p.data_ptr() for p in params] == addresses) == (flatten is None)
        runs.append(snapshot(opt))
    assert_identical(*runs)


def test_on_a_cpu_eager_steps_move_only_equal_tensors():
    params = make_params([(4, 4), (7,), (4, 4)])
    addresses = [p.data_ptr() for p in params]
    co.AdamW(params, compile=False).prepare()
    assert [p.data_ptr() == at for p, at in zip(params, addresses, strict=True)] == [0, 1, 0]


def test_a_weight_gives_up_its_memory_only_once_the_copy_has_run(streams):
    params = make_params([(4, 4), (7,)], torch.float32)
    addresses, seen = [p.data_ptr() for p in params], []
    streams.current.record_event().synchronize = lambda: seen.append([p.data_ptr() for p in params])
    co.SGD(params, compile=False, flatten=True).prepare()
    assert seen == [addresses] and params[0].data_ptr() != addresses[0]
    # `record_stream` needs a storage that the allocator knows, and a slice is none.
    assert params[0].untyped_storage() is params[1].untyped_storage()


@pytest.mark.usefixtures("large_from_1024")
def test_a_hook_on_another_stream_waits_for_the_one_before(streams, monkeypatch):
    model, reference = make_model("cpu"), make_model("cpu")
    opt = co.AdamW(model.parameters(), compile=False)
    co.step_in_backward(opt)
    side, run = streams.named("side"), Runner.run
    model[2].weight.register_hook(lambda _: setattr(streams, "current", side))
    monkeypatch.setattr(Runner, "run", lambda *args: (streams.log.append("run"), run(*args)))
    loss_of(model, 0).backward()
    assert streams.log[:2] == ["side waits for default", "run"] and set(streams.log[2:]) == {"run"}
    train(reference, torch.optim.AdamW(reference.parameters()), [0])
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
