"""A run that is saved, copied or rolled back goes on to the last bit."""

import copy
import pickle

import pytest
import torch

from tests.checkpoints.files import through_file, to_bytes
from tests.engine.models import mixed_params, refused
from tests.support import (
    assert_identical,
    assert_matches,
    clone_params,
    make_grads,
    make_params,
    params_of,
    run_steps,
    snapshot,
)
from tests.table import MAIN, STATE_KINDS, TABLE, over


def assert_resumes(config, params, **extras):
    opt = config.build(config.groups(params), **extras)
    run_steps(config, opt, params, range(3))
    others = clone_params(params)
    resumed = config.build(config.groups(others), **extras)
    resumed.load_state_dict(through_file(opt.state_dict(), "cpu"))
    run_steps(config, opt, params, range(3, 5))
    run_steps(config, resumed, others, range(3, 5))
    assert_identical(snapshot(resumed), snapshot(opt))


@over(MAIN, exhaustive=TABLE)
def test_resume_is_exact(config, device):
    assert_resumes(config, mixed_params(device, torch.float32))


@over([*STATE_KINDS, "sgd-plain"], exhaustive=MAIN)
@pytest.mark.parametrize("precision", ["native", "stochastic", "master"])
def test_resume_is_exact_in_every_precision(config, device, precision):
    assert_resumes(config, make_params(dtype=torch.bfloat16, device=device), precision=precision)


@over(["adamw"])
@pytest.mark.parametrize("precision", ["native", "stochastic", "master"])
def test_resume_is_exact_for_large_float16_tensors(config, device, precision):
    assert_resumes(config, mixed_params(device, torch.float16), precision=precision, eps=1e-3)


@over(["sgd", "adamw"])
def test_resume_after_a_skipped_first_step(config, device):
    params, others = make_params(device=device), make_params(device=device)
    opt, resumed = (config.build(each, skip_nonfinite=True) for each in (params, others))
    config.step(opt, params, [g + torch.inf for g in make_grads(params, 0)])
    resumed.load_state_dict(through_file(opt.state_dict()))
    for each in (opt, resumed):
        run_steps(config, each, params_of(each), range(2))
    assert_identical(snapshot(resumed), snapshot(opt))
    assert resumed.skipped_steps == 1


@over(STATE_KINDS, exhaustive=MAIN)
@pytest.mark.parametrize("at", [0, 1])
def test_rolling_back_a_live_optimizer(config, device, at):
    params = mixed_params(device, torch.float32)
    opt = config.build(params)
    run_steps(config, opt, params, range(at))
    weights = clone_params(params)
    saved = through_file(opt.state_dict())
    untouched = copy.deepcopy(saved["state"])
    run_steps(config, opt, params, range(at, 3))
    expected = snapshot(opt)
    for p, weight in zip(params, weights, strict=True):
        p.data.copy_(weight)
    opt.load_state_dict(saved)
    run_steps(config, opt, params, range(at, 3))
    assert_identical(snapshot(opt), expected)
    assert_identical(saved["state"], untouched)


@over(["adamw"])
@pytest.mark.parametrize("prepared", [False, True])
def test_loading_a_live_state_dict_shares_no_memory(config, device, prepared):
    params, others = mixed_params(device), mixed_params(device)
    opt, other = config.build(params), config.build(others)
    run_steps(config, opt, params, [1])
    if prepared:
        other.prepare()
    other.load_state_dict(opt.state_dict())
    before = snapshot(opt)
    run_steps(config, other, others, [1])
    assert_identical(snapshot(opt), before)


@pytest.mark.slow
@over(["lamb"])
@pytest.mark.parametrize("compile", [True, False], ids=["from-compiled", "from-eager"])
def test_checkpoints_cross_between_compiled_and_eager(config, device, compile):
    params = mixed_params(device, torch.float32)
    opt = config.build(params, compile)
    run_steps(config, opt, params, range(2))
    other = config.build(clone_params(params), not compile)
    other.load_state_dict(through_file(opt.state_dict()))
    for each in (opt, other):
        run_steps(config, each, params_of(each), range(2, 4))
    assert (opt.compiled, other.compiled) == (compile, not compile)
    assert_matches(other, opt)


@over([*STATE_KINDS, "muon", "soap", "agc-lars-torch-sgd", "lars-agc-sgd"], exhaustive=MAIN)
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o))], ids=["copy", "pickle"]
)
def test_a_copy_continues_alone(config, device, duplicate):
    opt = config.build(config.groups(mixed_params(device, torch.float32)))
    run_steps(config, opt, params_of(opt), range(2))
    other = duplicate(opt)
    for each in (opt, other):
        run_steps(config, each, params_of(each), range(2, 4))
    assert type(other) is type(opt) and not other.compiled
    assert_identical(snapshot(other), snapshot(opt))


@over(["adamw", "sparse-lamb", "adalite", "rescale-adam"])
def test_a_checkpoint_costs_only_its_own_bytes(config, device):
    params = mixed_params(device, torch.float32)
    opt = config.build(params)
    run_steps(config, opt, params, [1])
    state = opt.state_dict()["state"]
    clones = {n: {key: value.clone() for key, value in state[n].items()} for n in state}
    # Pickle's own bookkeeping varies by a few bytes.
    assert len(to_bytes(state)) <= len(to_bytes(clones)) + 128
    assert len(to_bytes(state[0])) <= len(to_bytes(clones[0])) + 128


@over(["prodigy-growing"])
def test_a_load_leaves_a_logged_number_as_it_was(config):
    params = make_params()
    opt = config.build(params)
    run_steps(config, opt, params, [1])
    saved = through_file(opt.state_dict())
    run_steps(config, opt, params, [3, 5])
    logged = opt.param_groups[0]["k"]
    opt.load_state_dict(saved)
    assert (logged, opt.param_groups[0]["k"]) == (3, 1)


@over(["adamw"])
def test_groups_that_share_a_tensor_lr_each_get_their_own_value(config, device):
    lr = torch.tensor(0.5, device=device)
    params = make_params(device=device)
    saved = config.build_torch([{"params": params[:2]}, {"params": params[2:], "lr": 0.25}], lr=1)
    opt = config.build([{"params": params[:2]}, {"params": params[2:]}], lr=lr)
    opt.load_state_dict(saved.state_dict())
    assert [group["lr"] for group in opt.param_groups] == [1, 0.25]
    assert opt.param_groups[0]["lr"] is lr


@over(["adamw"])
@pytest.mark.parametrize("prepared", [False, True])
def test_the_last_checkpoint_of_a_schedule_that_ends_below_zero(config, device, prepared):
    params = make_params(device=device)
    opt = config.build(params)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(opt, 0.1, 10, anneal_strategy="linear")
    for step in range(10):
        config.step(opt, params, make_grads(params, step))
        scheduler.step()
    assert opt.param_groups[0]["lr"] < -1e-3

    resumed = config.build(clone_params(params))
    if prepared:
        resumed.prepare()
    resumed.load_state_dict(through_file(opt.state_dict()))
    with refused(resumed, ValueError, "lr must be at least 0"):
        config.step(resumed, params_of(resumed), make_grads(params, 0))
    for each in (opt, resumed):
        run_steps(config, each, params_of(each), [1])
    assert_identical(snapshot(resumed), snapshot(opt))
