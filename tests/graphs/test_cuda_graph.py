"""The step in a plain torch.cuda.graph."""

import copy

import pytest
import torch

import compiled_optim as co
from compiled_optim.devices import KINDS
from tests.graphs.replay import StaticRun, no_host_sync
from tests.support import SHAPES, assert_identical, both_modes, make_params, snapshot
from tests.table import BY_NAME, MAIN, over

pytestmark = pytest.mark.cuda
CUDA = torch.device("cuda")
WITHOUT_PERIODIC_WORK = [config for config in MAIN if not config.is_periodic]


@pytest.fixture(autouse=True)
def both_kinds_of_batch(monkeypatch):
    monkeypatch.setattr(KINDS["cuda"], "large", 1024)


def start(config, compile=False, dtype=torch.float32, missing=(), **extras):
    params = make_params([*SHAPES, (37, 33), (64, 32), (2048,)], dtype, CUDA)
    run = StaticRun(config, config.build(params, compile, **extras), params, missing)
    run.opt.prepare()
    return run


def capture(run):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), no_host_sync(CUDA):
        run.step()
    return graph


def replay(run, graph, numbers):
    for number in numbers:
        run.feed(number)
        with no_host_sync(CUDA):
            run.schedule(number)
            run.opt.sync_hyperparameters()
            graph.replay()


def assert_graph_equals_ordinary_steps(config, *args, **kwargs):
    captured, ordinary = start(config, *args, **kwargs), start(config, *args, **kwargs)
    replay(captured, capture(captured), range(5))
    for number in range(5):
        ordinary.feed(number)
        with no_host_sync(CUDA):
            ordinary.schedule(number)
            ordinary.step()
    assert_identical(snapshot(captured.opt), snapshot(ordinary.opt))


@pytest.mark.every_cuda_case
@over(WITHOUT_PERIODIC_WORK)
@both_modes
def test_a_graph_of_the_very_first_step_follows_a_schedule(config, compile):
    assert_graph_equals_ordinary_steps(config, compile, missing=[1, 8])


@over(["adamw", "lamb", "sgdlars"])
@pytest.mark.parametrize("precision", ["stochastic", "master"])
def test_the_extras_are_captured(config, precision):
    extras = dict(max_grad_norm=1.0, skip_nonfinite=True, precision=precision)
    assert_graph_equals_ordinary_steps(config, config.name == "adamw", torch.bfloat16, **extras)


def test_a_replay_follows_a_scheduled_tensor_lr_by_itself():
    results = []
    for graphed in (True, False):
        run = start(BY_NAME["adamw"], lr=torch.tensor(0.1, device=CUDA))
        scheduler = torch.optim.lr_scheduler.ExponentialLR(run.opt, 0.5)
        step = capture(run).replay if graphed else run.step
        for _ in range(4):
            with no_host_sync(CUDA):
                step()
            scheduler.step()
        results.append(snapshot(run.opt))
    assert_identical(*results)


def test_a_replay_skips_and_counts_a_nonfinite_step():
    run = start(BY_NAME["lamb"], skip_nonfinite=True)
    graph = capture(run)
    replay(run, graph, [0])
    before = snapshot(run.opt)
    run.grads[-1][5] = torch.nan
    graph.replay()
    assert_identical(snapshot(run.opt), before)
    assert run.opt.skipped_steps == 1


@over(WITHOUT_PERIODIC_WORK)
def test_a_graph_survives_a_resume(config):
    run = start(config)
    graph = capture(run)
    replay(run, graph, range(2))
    weights, saved = [p.detach().clone() for p in run.params], copy.deepcopy(run.opt.state_dict())
    replay(run, graph, range(2, 4))
    expected = snapshot(run.opt)

    torch._foreach_copy_([p.detach() for p in run.params], weights)
    run.opt.load_state_dict(saved)
    replay(run, graph, range(2, 4))
    assert_identical(snapshot(run.opt), expected)


def test_an_ordinary_step_with_other_gradients_leaves_the_graph_right():
    results = []
    for graphed in (True, False):
        run = start(BY_NAME["adamw"])
        step = capture(run).replay if graphed else run.step
        run.params[0].grad = None
        run.step()
        run.params[0].grad = run.grads[0]
        step()
        results.append(snapshot(run.opt))
    assert_identical(*results)


def test_what_cannot_be_captured_says_why():
    def attempt(opt):
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            p.grad.add_(1)
            opt.step()

    (p,) = make_params([(3,)], device=CUDA)
    p.grad = torch.ones_like(p)
    with pytest.raises(RuntimeError, match=r"optimizer\.prepare\(\)"):
        attempt(co.SGD([p], compile=False))

    opt = co.SGD([p], lr=torch.tensor(0.1), compile=False)
    opt.step()
    with pytest.raises(RuntimeError, match="cannot follow a CPU tensor"):
        attempt(opt)


@over(["soap"])
def test_periodic_work_is_refused(config):
    run = start(config)
    with pytest.raises(RuntimeError, match="only every few steps"):
        capture(run)
