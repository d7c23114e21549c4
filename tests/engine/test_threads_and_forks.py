"""One optimizer that several threads use, or that a forked child inherits."""

import copy
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import compiled_optim as co
from tests.support import (
    assert_identical,
    assert_ran_compiled,
    make_grads,
    make_params,
    set_grads,
    snapshot,
)

pytestmark = pytest.mark.xdist_group("Adam")


@pytest.fixture
def frequent_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def at_once(*tasks):
    with ThreadPoolExecutor(len(tasks)) as pool:
        for future in [pool.submit(task) for task in tasks]:
            future.result()


def start(compile):
    params = make_params(dtype=torch.float32)
    set_grads(params, make_grads(params, 0))
    return co.AdamW(params, compile=compile)


def test_threads_that_step_save_and_release_lose_no_update(tracked, frequent_switching):
    shared, alone = start(tracked), start(tracked)

    def repeat(action, times=30):
        return lambda: [action() for _ in range(times)]

    others = (shared.state_dict, shared.state_dict, shared.release_buffers, shared.prepare)
    at_once(*map(repeat, (shared.step, shared.step, shared.sync_hyperparameters, *others)))
    repeat(alone.step, 60)()
    torch.testing.assert_close(snapshot(shared), snapshot(alone))
    if tracked:
        assert_ran_compiled(shared)


def test_a_load_never_meets_half_a_step(tracked, frequent_switching):
    opt = start(tracked)
    opt.step()
    saved = copy.deepcopy(opt.state_dict())
    at_once(
        lambda: [opt.step() for _ in range(50)],
        lambda: [opt.load_state_dict(saved) for _ in range(10)],
    )
    assert len({int(entry["step"]) for entry in opt.state.values()}) == 1
    assert all(entry["step"] == 1 for entry in saved["state"].values())


def test_a_wrapper_stays_in_a_step_that_outlasts_another_threads():
    def build():
        params = make_params()
        set_grads(params, make_grads(params, 0))
        return co.LARS(co.AGC(params, co.SGD(params, lr=0.1, compile=False)))

    shared, alone = build(), build()
    first_inside, second_inside, first_done = (threading.Event() for _ in range(3))

    def first():
        shared.step(lambda: (first_inside.set(), second_inside.wait(30)))
        first_done.set()

    def second():
        first_inside.wait(30)
        shared.step(lambda: (second_inside.set(), first_done.wait(30)))

    at_once(first, second)
    alone.step()
    alone.step()
    assert_identical(snapshot(shared), snapshot(alone))


FORK = """
import os, signal, sys, threading, torch, compiled_optim as co
torch.set_num_threads(2)
# torch would update each of these on one thread. Together they are worth two.
params = [torch.zeros(600, requires_grad=True) for _ in range(600)]
for p in params:
    p.grad = torch.ones(600)
opt = co.AdamW(params, lr=1.0, weight_decay=0, compile=sys.argv[1] == "True")
opt.step(), opt.step()

# Another thread is saving while this one forks.
inside, forked = threading.Event(), threading.Event()
opt.register_state_dict_pre_hook(lambda _: (inside.set(), forked.wait(60)))
threading.Thread(target=opt.state_dict).start()
inside.wait()
child = os.fork()
forked.set()
signal.alarm(60)
opt.step()
assert torch.allclose(torch.cat(params), torch.tensor(-3.0), atol=1e-4)
assert torch.get_num_threads() == 2
if not child:
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_steps(tracked):
    subprocess.run([sys.executable, "-c", FORK, str(tracked)], check=True, timeout=600)
