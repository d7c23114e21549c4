"""The quirks and departures in the arithmetic of OverlapSGD and Adalite."""

import pytest
import torch

from tests.support import Pair, assert_near, both_modes, make_grads, make_params
from tests.table import TABLE, over

IN_BACKWARD = [config for config in TABLE if config.in_backward]
SPARED = [(), (1,), (4, 1), (4, 1, 1)]


@both_modes
@over(IN_BACKWARD)
def test_lr_given_to_a_step_holds_until_the_next_one_given(config, device, compile):
    pair = Pair(config, make_params(device=device), compile, lr=None)
    for step, lr in enumerate([0.05, None, 0.01, None]):
        if lr is not None:
            pair.oracle.param_groups[0]["lr"] = lr
        grads = make_grads(pair.params, step)
        config.step(pair.ours, pair.params, grads, lr=lr)
        config.step(pair.oracle, pair.oracle_params, grads)
        pair.check()
        assert all(p.grad is None for p in pair.params)


@both_modes
@over(["overlap-sgd", "adalite"])
def test_decay_alone_moves_a_weight_with_a_zero_gradient(config, device, compile):
    [p] = make_params([(5, 3)], device=device)
    expected = p.detach() * (1 - config.options["lr"] * config.options["decay"])
    Pair(config, [p], compile).step([torch.zeros_like(p)])
    assert_near(p, expected, 1e-14, "the decayed weight")


@both_modes
@pytest.mark.parametrize("shape", [*SPARED, (4,), (1, 4), (3, 2, 2)], ids=str)
@over(["adalite"])
def test_centring_removes_a_constant_unless_it_is_one_element(config, device, compile, shape):
    [p] = make_params([shape], device=device)
    before = p.detach().clone()
    Pair(config, [p], compile, decay=0.0).step([torch.ones_like(p)])
    assert torch.equal(p, before) == (shape not in SPARED)


@both_modes
@over(["adalite", "adalite-momentum"])
def test_adalite_counts_steps_that_a_tensor_sat_out(config, device, compile):
    pair = Pair(config, make_params([(5, 3), (7,), (4, 2)], device=device), compile)
    for step, missing in enumerate([[1], [1, 2], [2], [], [0], []]):
        pair.step(make_grads(pair.params, step, missing))
