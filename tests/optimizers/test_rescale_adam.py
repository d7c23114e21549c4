"""RescaleAdam's limits and its two branches."""

import pytest
import torch

from tests.support import Pair, assert_near, both_modes, make_grads, make_params
from tests.table import over

BOTH = ["rescale-adam", "rescale-adam-limits-amsgrad"]


def push(pair, direction, sign, steps):
    """Scales after steps along `direction`: a positive sign shrinks them."""
    scales = []
    for _ in range(steps):
        pair.step([sign * direction])
        scales.append(float(pair.ours.state[pair.params[0]]["alpha"]))
    return scales


@both_modes
@over(BOTH)
def test_scale_reaches_min_scale_and_leaves_it(config, device, compile):
    [p] = make_params([(5, 3)], device=device)
    start = p.detach().clone()
    pair = Pair(config, [p], compile, lr=0.3, betas=(0.5, 0.6), min_scale=0.6)
    assert push(pair, start, +1, steps=3)[1:] == pytest.approx([0.6, 0.6])
    scale = push(pair, start, -1, steps=4)[-1]
    assert scale > 0.9
    assert_near(p, scale * start, 1e-12, "the rescaled weight")


@both_modes
@over(BOTH)
def test_scale_that_reaches_zero_stays_there(config, device, compile):
    [p] = make_params([(5, 3)], device=device)
    start = p.detach().clone()
    pair = Pair(config, [p], compile, lr=0.7, min_scale=0)
    assert push(pair, start, +1, steps=2)[-1] == 0
    assert push(pair, start, -1, steps=3) == [0, 0, 0]
    assert not p.any()


@both_modes
@over(BOTH)
def test_branches_keep_their_own_mean_and_count(config, device, compile):
    pair = Pair(config, make_params(device=device), compile, config.groups)
    for step, is_constraint in enumerate([False, True, True, False, False, True, False]):
        pair.step(
            make_grads(pair.params, step, missing=[1 + step % 3]), is_constraint=is_constraint
        )
    state = pair.ours.state[pair.params[0]]
    assert (state["cons_step"], state["step"]) == (3, 4)


@both_modes
@over(["rescale-adam"])
def test_initial_norm_is_taken_at_the_first_gradient(config, device, compile):
    pair = Pair(config, make_params([(4,), (4,), (4,)], device=device), compile)
    late, from_zero = 1, 2

    def fill(index, value):
        with torch.no_grad():
            pair.params[index].fill_(value)
            pair.oracle_params[index].fill_(value)

    fill(from_zero, 0.0)
    pair.step(make_grads(pair.params, seed=0, missing=[late]))
    fill(late, 3.0)
    fill(from_zero, 3.0)
    pair.step(make_grads(pair.params, seed=1))
    assert pair.ours.state[pair.params[late]]["init_norm"] == 6
    assert pair.ours.state[pair.params[from_zero]]["init_norm"] == 0
    assert (pair.params[from_zero] == 3).all()
