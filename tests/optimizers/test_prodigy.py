"""What Prodigy's one estimate for all groups allows."""

import pytest
import torch

import compiled_optim as co
from tests.engine.models import refused
from tests.support import Pair, assert_identical, make_grads, make_params, set_grads
from tests.table import BY_NAME

CONFIG = BY_NAME["prodigy-growing"]


@pytest.mark.parametrize(
    "option, value",
    [("lr", 0.5), ("betas", (0.5, 0.999)), ("beta3", 0.5), ("d0", 0.1), ("decouple", False)],
)
def test_groups_that_disagree_are_refused(option, value):
    params = make_params()
    opt = CONFIG.build([{"params": params[:3]}, {"params": params[3:], option: value}])
    set_grads(params, make_grads(params, 0))
    for call in (opt.step, opt.sync_hyperparameters):
        with refused(opt, ValueError, option):
            call()


def test_a_step_with_only_zero_gradients_does_not_count():
    pair = Pair(CONFIG, make_params())
    pair.step([torch.zeros_like(p) for p in pair.params])
    assert_identical(pair.params, make_params())
    assert pair.ours.state_dict()["param_groups"][0]["k"] == 0
    pair.run(range(3))


def test_a_group_at_lr_zero_stays_put_also_without_momentum():
    params = make_params()
    groups = [{"params": params[:3]}, {"params": params[3:], "lr": 0.0}]
    opt = CONFIG.build(groups, betas=(0.0, 0.9), weight_decay=0)
    CONFIG.step(opt, params, make_grads(params, 0))
    assert_identical(params[3:], make_params()[3:])
    assert not torch.equal(params[0], make_params()[0])


def test_the_table_lets_d_grow_and_every_group_shows_it():
    pair = Pair(CONFIG, make_params(), groups=CONFIG.groups)
    pair.run(range(8))
    assert pair.oracle.d > 2 * CONFIG.options["d0"]
    assert [float(g["d"]) for g in pair.ours.param_groups] == pytest.approx([pair.oracle.d] * 2)


def test_it_cannot_step_in_backward():
    with pytest.raises((ValueError, RuntimeError), match="cannot step in backward"):
        co.step_in_backward(CONFIG.build(make_params()))
