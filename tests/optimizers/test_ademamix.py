"""AdEMAMix beside pytorch_optimizer's, and with the options that the table leaves out."""

import pytest
import torch

import compiled_optim as co
from tests.support import (
    Pair,
    assert_identical,
    assert_near,
    make_grads,
    make_params,
    set_grads,
    snapshot,
)
from tests.table import BY_NAME

ADEMAMIX = BY_NAME["ademamix"]


@pytest.mark.parametrize("warmup", [None, 8])
def test_it_follows_pytorch_optimizers(warmup):
    reference = pytest.importorskip("pytorch_optimizer").AdEMAMix
    options = dict(lr=0.01, weight_decay=0.1)
    params = make_params()
    others = make_params()
    ours = co.AdEMAMix(params, beta3_warmup=warmup, alpha_warmup=warmup, compile=False, **options)
    theirs = reference(others, alpha=2.0, t_alpha_beta3=warmup, weight_decouple=True, **options)
    # Past the end of its warm-up, the reference's formula for β₃ has a pole.
    for step in range(8):
        for opt, tensors in ((ours, params), (theirs, others)):
            set_grads(tensors, make_grads(tensors, step))
            opt.step()
    for p, q in zip(params, others, strict=True):
        assert_near(p, q, 1e-5, "a weight")
        assert_near(ours.state[p]["exp_avg_slow"], theirs.state[q]["exp_avg_slow"], 1e-3, "z")


@pytest.mark.parametrize("name", ["beta3_warmup", "alpha_warmup"])
def test_a_group_can_do_without_one_warmup(name):
    def groups(params):
        return [{"params": params[:3]}, {"params": params[3:], name: None}]

    Pair(ADEMAMIX, make_params(), groups=groups).run(range(4))


def test_the_authors_checkpoint_has_no_fast_momentum_at_a_beta1_of_zero():
    pair, resumed = (Pair(ADEMAMIX, make_params(), betas=(0.0, 0.9, 0.99)) for _ in range(2))
    for each in (pair, resumed):
        each.run([1])
    saved = pair.ours.state_dict()
    state = {n: {**e, "step": 1, "exp_avg_fast": None} for n, e in saved["state"].items()}
    resumed.ours.load_state_dict({**saved, "state": state})
    for each in (pair, resumed):
        each.run([3])
    assert_identical(snapshot(resumed.ours), snapshot(pair.ours))


@pytest.mark.parametrize(
    "bad", [{"betas": (0.9, 0.999)}, {"betas": (0.9, 0.9, 1)}, {"alpha": -1}, {"alpha_warmup": -1}]
)
def test_a_bad_option_is_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        co.AdEMAMix(make_params(), compile=False, **bad)


def test_create_builds_it():
    opt = co.create("ademamix", torch.nn.Linear(3, 2), weight_decay=0.1, compile=False)
    assert type(opt) is co.AdEMAMix
    assert [group["weight_decay"] for group in opt.param_groups] == [0.1, 0]
