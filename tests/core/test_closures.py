"""`step(closure)`, as in torch.optim."""

import torch

from tests.engine.models import refused
from tests.support import Pair, assert_identical, linear_loss, make_grads, make_params, snapshot
from tests.table import MAIN, STEP_KINDS, TABLE, over


@over(STEP_KINDS, exhaustive=TABLE)
def test_a_closure_runs_once_and_first_with_autograd_on(config, device):
    params, others = make_params(device=device), make_params(device=device)
    opt, reference = config.build(params), config.build(others)
    losses = []

    def closure():
        losses.append(sum(p.square().sum() for p in params))
        losses[-1].backward()
        return losses[-1]

    with torch.no_grad():
        returned = opt.step(closure)
    config.step(reference, others, [2 * p.detach() for p in others], returned.detach())
    assert len(losses) == 1 and returned is losses[0]
    assert_identical(snapshot(opt), snapshot(reference))


@over(config for config in STEP_KINDS if not config.in_backward)
def test_a_step_with_a_closure_follows_the_oracle(config, device):
    pair = Pair(config, make_params(device=device))
    grads = make_grads(pair.params, seed=0)
    losses = []

    def closure():
        losses.append(linear_loss(pair.params, grads))
        losses[-1].backward()
        return losses[-1]

    with torch.no_grad():
        returned = pair.ours.step(closure)
    assert len(losses) == 1
    assert returned is losses[0]
    config.step(pair.oracle, pair.oracle_params, grads, returned.item())
    pair.check()


def failing_closure():
    raise ArithmeticError("out of order")


@over(STEP_KINDS, exhaustive=MAIN)
def test_an_exception_in_a_closure(config, device):
    pair = Pair(config, make_params(device=device))
    pair.run([1])
    with refused(pair.ours, ArithmeticError, "out of order"):
        pair.ours.step(failing_closure)
    pair.run([2])
