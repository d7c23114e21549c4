import gc
import sys
import weakref

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import compiled_optim as co
from compiled_optim.kernels import loaded as kernels
from compiled_optim.kernels.store import warn_once
from tests.engine.models import mixed_params, refused
from tests.support import Pair, make_grads, make_params, run_steps
from tests.table import MAIN, over, set_grads


def fail(*args, **kwargs):
    raise ArithmeticError("out of order")


@over([*MAIN, "lars-torch-sgd"])
def test_an_exception_in_a_closure(config, device):
    pair = Pair(config, make_params(device=device))
    pair.run([1])
    with refused(pair.ours, ArithmeticError, "out of order"):
        pair.ours.step(fail)
    pair.run([2])


@pytest.fixture
def broken_compiler(monkeypatch):
    def break_it():
        monkeypatch.setattr(kernels, "_loaded", {})
        monkeypatch.setattr(kernels, "_load", fail)

    return break_it


@over(["adamw"])
def test_a_failed_compilation_in_mid_run(config, device, broken_compiler, monkeypatch):
    pair = Pair(config, mixed_params(device, torch.float32), compile=True)
    pair.run([1])
    broken_compiler()
    pair.set(amsgrad=True)
    with refused(pair.ours, RuntimeError, "cannot compile.*out of order"):
        pair.ours.step()
    monkeypatch.undo()
    pair.set(amsgrad=False)
    pair.run([2])


def test_by_default_a_failed_compilation_runs_eagerly(device, broken_compiler, monkeypatch):
    monkeypatch.delenv("COMPILED_OPTIM_COMPILE", raising=False)
    warn_once.cache_clear()
    broken_compiler()
    (p,) = make_params([(3,)], device=device)
    p.grad = p.detach().clone()
    opt = co.SGD([p], lr=1.0)
    with pytest.warns(UserWarning, match="eagerly.*out of order"):
        opt.step()
    assert not p.any() and not opt.compiled


@over(["adamw"])
def test_ten_thousand_steps_do_not_grow(config, device):
    params = make_params([(5, 3), (7,)], torch.float32, device)
    opt, grads = config.build(params, compile=True), make_grads(params, 0)

    def held_after(steps):
        for step in range(steps):
            opt.param_groups[0]["lr"] = 1e-3 / (1 + step)
            set_grads(params, [grads[0], grads[1] if step % 7 else None])
            opt.step()
        gc.collect()
        return sys.getallocatedblocks(), torch.cuda.memory_allocated() if params[0].is_cuda else 0

    (blocks, cuda_bytes), (blocks_later, cuda_bytes_later) = held_after(500), held_after(10_000)
    assert blocks_later - blocks < 500
    assert cuda_bytes_later <= cuda_bytes


@over([*MAIN, "lars-torch-sgd"])
def test_a_dropped_optimizer_frees_its_state_without_the_collector(config, device):
    params = mixed_params(device)
    gc.disable()
    try:
        opt = config.build(params)
        run_steps(config, opt, params, [1])
        reference, weights = weakref.ref(opt), [p.detach().clone() for p in params]
        state = [StorageWeakRef(v.untyped_storage()) for p in params for v in opt.state[p].values()]
        del opt
        assert reference() is None
        assert all(storage.expired() for storage in state)
    finally:
        gc.enable()
    assert all(map(torch.equal, params, weights))


@over(["adamw", "sgdlars"])
def test_a_step_keeps_no_gradient_alive(config, device):
    params = mixed_params(device)
    opt = config.build(params)
    run_steps(config, opt, params, [1])
    grads = [StorageWeakRef(p.grad.untyped_storage()) for p in params]
    opt.zero_grad()
    assert all(storage.expired() for storage in grads)
