"""A new GPU's first minute. Each test needs what the one before has shown."""

import pytest
import torch

import compiled_optim as co
from tests.gpu.common import (
    assert_trains_as_torch,
    by_capture_step,
    by_graphed,
    by_loop,
    mlp,
    regression_loss,
)
from tests.graphs.replay import no_host_sync
from tests.support import assert_matches, assert_ran_compiled, make_grads, make_params, set_grads

pytestmark = [pytest.mark.cuda, pytest.mark.every_cuda_case]
CUDA = torch.device("cuda")
SHAPES = [(3,), (), (37, 33), (1024, 1025)]


def steps(make, count):
    params = make_params(SHAPES, torch.float32, CUDA)
    optimizer = make(params, lr=0.01)
    for number in range(count):
        set_grads(params, make_grads(params, number))
        optimizer.step()
    return optimizer


def compiled_adamw(params, lr):
    return co.AdamW(params, lr, compile=True)


def test_a_kernel_launches_and_the_step_does_not_wait_for_it():
    optimizer = steps(compiled_adamw, 2)
    with no_host_sync(CUDA):
        optimizer.step()
    torch.cuda.synchronize()
    assert_ran_compiled(optimizer)


def test_the_step_agrees_with_torchs():
    assert_matches(steps(compiled_adamw, 5), steps(torch.optim.AdamW, 5))


def test_a_captured_step_agrees_with_torchs():
    ours, theirs = steps(compiled_adamw, 1), steps(torch.optim.AdamW, 1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ours.step()
    for lr in (0.02, 0.005):
        ours.param_groups[0]["lr"] = theirs.param_groups[0]["lr"] = lr
        ours.sync_hyperparameters()
        graph.replay()
        theirs.step()
    assert_matches(ours, theirs)


@pytest.mark.parametrize("route", [by_loop, by_capture_step, by_graphed])
def test_training_agrees_with_torchs(route):
    torch.manual_seed(0)
    batches = [*torch.randn(3, 32, 64, device=CUDA)]
    assert_trains_as_torch(route, mlp().to(CUDA), regression_loss, batches, 1e-3)
