"""The two modes of AdamWScheduleFree."""

import pytest
import schedulefree
import torch

import compiled_optim as co
from tests.checkpoints.files import through_file
from tests.engine.models import mixed_params, refused
from tests.support import (
    Pair,
    assert_identical,
    assert_matches,
    assert_near,
    linear_loss,
    make_grads,
    make_params,
    params_of,
    run_steps,
    set_grads,
    snapshot,
    step_inputs,
)
from tests.table import BY_NAME

CONFIG = BY_NAME["schedule-free"]


def test_eval_and_train_move_the_weights_as_the_reference_does(device):
    ours = CONFIG.build(make_params(device=device))
    theirs = schedulefree.AdamWScheduleFree(make_params(device=device), **CONFIG.options)
    for steps in (range(3), range(3, 6)):
        for opt in (ours, theirs):
            opt.train()
            opt.train()
            run_steps(CONFIG, opt, params_of(opt), steps)
        trained = snapshot(ours)
        for opt in (ours, theirs):
            opt.eval()
            opt.eval()
        assert_matches(ours, theirs)
        assert not torch.equal(params_of(ours)[0], trained[0]["weight"])


def test_the_mode_is_part_of_a_checkpoint():
    source, target = CONFIG.build(make_params()), CONFIG.build(make_params())
    run_steps(CONFIG, source, params_of(source), range(3))
    source.eval()
    for p, q in zip(params_of(source), params_of(target), strict=True):
        q.data.copy_(p)
    target.load_state_dict(through_file(source.state_dict()))
    source.train()
    target.train()
    assert_identical(snapshot(target), snapshot(source))


def test_a_step_in_eval_mode_is_refused():
    params = make_params()
    opt = co.AdamWScheduleFree(params, compile=False)
    set_grads(params, make_grads(params, 0))
    with refused(opt, RuntimeError, r"train\(\)"):
        opt.step()


def test_eval_without_momentum_is_refused():
    opt = CONFIG.build(make_params(), betas=(0.0, 0.9))
    run_steps(CONFIG, opt, params_of(opt), range(2))
    with refused(opt, ValueError, r"betas\[0\]"):
        opt.eval()


def test_eval_after_only_skipped_steps_moves_nothing():
    params = make_params()
    opt = CONFIG.build(params, skip_nonfinite=True)
    CONFIG.step(opt, params, [torch.full_like(p, torch.nan) for p in params])
    opt.eval()
    assert_identical(params, make_params())


def test_master_weights_survive_an_evaluation():
    narrow = make_params(dtype=torch.bfloat16)
    wide = [torch.nn.Parameter(p.detach().float()) for p in narrow]
    ours, exact = CONFIG.build(narrow, precision="master"), CONFIG.build(wide)
    for step in range(4):
        grads = make_grads(narrow, step)
        for opt in (ours, exact):
            opt.train()
            CONFIG.step(opt, params_of(opt), grads)
            opt.eval()
    for p, q in zip(narrow, wide, strict=True):
        assert_near(ours.state[p]["master_weight"], q, 1e-6, "master weight")
        assert_identical(p.detach(), ours.state[p]["master_weight"].bfloat16())


def test_it_steps_in_backward_and_only_in_train_mode(device):
    pair = Pair(CONFIG, mixed_params(device), groups=CONFIG.groups)
    co.step_in_backward(pair.ours)
    for step in range(4):
        grads, _ = step_inputs(pair.params, step)
        linear_loss(pair.params, grads).backward()
        CONFIG.step(pair.oracle, pair.oracle_params, grads)
        pair.check()
    pair.ours.eval()
    with refused(pair.ours, RuntimeError, r"train\(\)"):
        linear_loss(pair.params, grads).backward()


@pytest.mark.parametrize("training", [True, False])
def test_a_late_group_joins_in_the_present_mode(training):
    opt = CONFIG.build(make_params())
    if training:
        opt.train()
    else:
        opt.eval()
    opt.add_param_group({"params": make_params([(3,)])})
    assert [group["train_mode"] for group in opt.param_groups] == [training] * 2


def test_the_mode_cannot_change_while_an_average_stands_in():
    params = make_params()
    opt = CONFIG.build(params, ema_decay=0.5)
    run_steps(CONFIG, opt, params, range(2))
    with opt.ema_weights(), refused(opt, RuntimeError, "ema_weights"):
        opt.eval()
    assert opt.param_groups[0]["train_mode"]
