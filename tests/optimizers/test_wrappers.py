"""LARS and AGC around our optimizers, around torch.optim's and around each other."""

from dataclasses import replace

import pytest
import torch

import compiled_optim as co
from tests import oracle
from tests.optimizers.sizes import shrink_thresholds
from tests.support import (
    SHAPES,
    Pair,
    assert_matches,
    assert_near,
    both_modes,
    make_grads,
    make_params,
    run_steps,
)
from tests.table import BY_NAME, MAIN, TABLE, over, select, with_extras

LARS = ("LARS", dict(trust_coef=0.005))
AGC = ("AGC", dict(clipping=0.3))
AGC_OUTPUT = ("AGC", dict(clipping=0.2, units="output"))
NESTINGS = {
    "lars": (LARS,),
    "agc": (AGC,),
    "agc-output": (AGC_OUTPUT,),
    "lars-agc": (AGC, LARS),
    "agc-lars": (LARS, AGC_OUTPUT),
    "lars-lars": (LARS, ("LARS", dict(clip=False))),
    "agc-agc": (AGC_OUTPUT, AGC),
}
INNER = [config for config in with_extras(MAIN) if not config.wrappers]
INNER += select("sparse-lamb-freeze")
# torch's SparseAdam takes no dense gradient, which is what a wrapper leaves.
INNER_OF_TORCH = [config for config in INNER if config.in_torch and config.name != "sparse-adam"]
SMALL_AND_LARGE = [*SHAPES, (2, 3, 2, 1, 2), (40, 33), (9, 11, 13), (9, 7, 5, 4), (1100,)]

every_nesting = pytest.mark.parametrize("wrappers", NESTINGS.values(), ids=NESTINGS)


def assert_follows_the_oracle_inside(wrappers, config, device, monkeypatch):
    shrink_thresholds(monkeypatch, device)
    config, shapes = replace(config, wrappers=wrappers, unclipped=2), SMALL_AND_LARGE
    if config.optimizer == "Adafactor" and "AGC" in dict(wrappers):
        # One cuts a filter bank by its first dimension, and the other by its last two.
        with pytest.raises(ValueError, match="4-D tensor cannot be cut"):
            Pair(config, make_params([(2, 3, 2, 2)], device=device)).run([1])
        shapes = [shape for shape in shapes if len(shape) < 4]
    Pair(config, make_params(shapes, device=device), groups=config.groups).run(range(4))


@over(INNER)
def test_both_wrappers_around_each_of_ours(config, device, monkeypatch):
    assert_follows_the_oracle_inside((AGC, LARS), config, device, monkeypatch)


@every_nesting
@over(["sgd", "adamw", "adafactor", "sparse-lamb-freeze", "muon"], exhaustive=INNER)
def test_every_nesting_around_ours(config, device, wrappers, monkeypatch):
    assert_follows_the_oracle_inside(wrappers, config, device, monkeypatch)


@every_nesting
@over(["sgd", "adamw"], exhaustive=INNER_OF_TORCH)
def test_every_nesting_around_torchs(config, device, wrappers, monkeypatch):
    shrink_thresholds(monkeypatch, device)
    config = replace(config, wrappers=wrappers, unclipped=2, foreign=True)
    Pair(config, make_params(SMALL_AND_LARGE, device=device), groups=config.groups).run(range(4))


@over(config for config in TABLE if config.wrappers)
def test_shares_groups_and_state_with_the_wrapped_optimizer(config, device):
    params = make_params(device=device)
    inner = config.build_inner(params)
    opt = config.wrap(co, inner, compile=False)
    run_steps(config, opt, params, range(2))
    assert isinstance(opt, torch.optim.Optimizer)
    assert opt.param_groups is inner.param_groups
    assert opt.state is inner.state
    assert inner.param_groups[0]["weight_decay"] == config.options["weight_decay"]


@both_modes
@over(["sgdlars", "lars-torch-sgd"])
def test_lars_passes_a_group_through_with_its_decay(config, device, compile):
    params, torch_params = make_params(device=device), make_params(device=device)
    opt = config.build([{"params": params, "lars": False}], compile)
    reference = BY_NAME["sgd"].build_torch(torch_params, dampening=0)
    run_steps(config, opt, params, range(3))
    run_steps(config, reference, torch_params, range(3))
    assert opt.compiled == compile
    assert_matches(opt, reference)


@both_modes
@over(["sgdlars", "lars-torch-sgd"])
def test_lars_clips_to_one_at_zero_lr(config, device, compile):
    [p] = make_params([(5, 3)], device=device)
    pair = Pair(config, [p], compile, lr=0.0)
    [g] = make_grads([p], seed=0)
    pair.step([g])
    decayed = g + config.options["weight_decay"] * p
    assert_near(pair.ours.state[p]["momentum_buffer"], decayed, 1e-14, "momentum")


@both_modes
@over(["sgdlars", "lars-adamw", "lars-torch-sgd"])
def test_lars_does_not_decay_under_a_zero_gradient(config, device, compile):
    [p] = make_params([(5, 3)], device=device)
    before = p.detach().clone()
    Pair(config, [p], compile).step([torch.zeros_like(p)])
    assert torch.equal(p, before)


@both_modes
@over(["agc-sgd", "agc-torch-adamw"])
def test_agc_leaves_parameters_outside_its_list_unclipped(config, device, compile):
    params, bare_params = (make_params([(5, 3), (5, 3)], device=device) for _ in range(2))
    pair = Pair(config, params, compile)
    bare = config.build_inner(bare_params)
    for step in range(2):
        grads = [100 * g for g in make_grads(params, step)]
        pair.step(grads)
        config.step(bare, bare_params, grads)
    assert not torch.allclose(params[0], bare_params[0])
    assert_near(params[1], bare_params[1], 1e-12, "the unlisted parameter")


@pytest.mark.parametrize("foreign", [False, True], ids=["ours", "torch"])
def test_agc_has_its_own_eps_and_a_floor_under_the_gradient_norm(device, foreign):
    wrappers = (("AGC", dict(clipping=1e-4, eps=1e-4)),)
    config = replace(BY_NAME["adamw"], wrappers=wrappers, foreign=foreign)
    p = torch.nn.Parameter(torch.zeros(1, dtype=torch.float64, device=device))
    pair = Pair(config, [p], betas=(0.0, 0.0), eps=0.5)
    pair.step([torch.full_like(p, 1e-7)])  # times clipping·eps, over the floor of 1e-6
    assert pair.ours.state[p]["exp_avg"].item() == pytest.approx(1e-9, rel=1e-12, abs=0)


@pytest.mark.parametrize("units", [{}, {"units": "legacy"}, {"units": "output"}], ids=str)
@pytest.mark.parametrize("rank", range(6))
def test_unitwise_norm(device, rank, units):
    [x] = make_params([(3, 4, 2, 5, 2)[:rank]], device=device)
    norms = co.unitwise_norm(x, **units)
    expected = oracle.unitwise_norm(x, **units)
    torch.testing.assert_close(norms.expand_as(x), expected.expand_as(x))
