"""How DeltaAdaGrad's rate answers to the loss."""

import pytest
import torch

from tests.support import Pair, both_modes, make_grads, make_params, set_grads
from tests.table import over

delta_adagrad = over(["delta-adagrad"])


@both_modes
@delta_adagrad
def test_factor_at_each_limit_and_between_them(config, device, compile):
    pair = Pair(config, make_params([(5, 3), (7,)], device=device), compile)
    factors = []
    for step, loss in enumerate([0.5, 1000.0, 500.0, 499.01]):
        pair.step(make_grads(pair.params, step), loss)
        factors += pair.oracle.factors
    assert 0.001 < factors[0] < 0.1
    assert factors[1:] == [0.001, 0.001, 0.1]


@both_modes
@delta_adagrad
def test_loss_falling_by_exactly_one(config, device, compile):
    pair = Pair(config, make_params([(5, 3), (7,)], device=device), compile)
    first, second = make_grads(pair.params, seed=0)
    pair.step([first, second], loss=3.0)
    pair.step([first, 0 * second], loss=2.0)
    assert pair.oracle.factors == [0.1]
    pair.step([0 * first, 0 * second], loss=1.0)
    assert pair.oracle.factors == [0.001]


@delta_adagrad
def test_mean_spans_the_dtypes_of_a_group(config, device):
    params = make_params([(5, 3)], device=device) + make_params([(30, 9)], torch.float32, device)
    pair = Pair(config, params, tolerance=1e-6)
    pair.step(make_grads(params, seed=0))
    assert 0.001 < pair.oracle.factors[0] < 0.1


@both_modes
@delta_adagrad
def test_keeps_a_copy_of_a_tensor_loss_and_returns_the_loss(config, device, compile):
    pair = Pair(config, make_params([(5, 3), (7,)], device=device), compile)
    loss = torch.zeros((), dtype=torch.float64, device=device)
    for step, value in enumerate([0.9, 0.5, 0.8]):
        grads = make_grads(pair.params, step)
        assert config.step(pair.ours, pair.params, grads, loss.fill_(value)) is loss
        config.step(pair.oracle, pair.oracle_params, grads, value)
        pair.check()


@delta_adagrad
def test_refuses_a_step_without_a_loss(config, device):
    pair = Pair(config, make_params(device=device))
    set_grads(pair.params, make_grads(pair.params, seed=0))
    with pytest.raises((ValueError, TypeError, RuntimeError), match="loss"):
        pair.ours.step()
    pair.run(range(2))
