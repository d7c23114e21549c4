"""`ema_decay` beside torch's AveragedModel, and `track_norms` beside plain norms."""

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import compiled_optim as co
from tests.checkpoints.files import through_file
from tests.engine.models import mixed_params, refused
from tests.graphs.replay import StaticRun
from tests.graphs.simulation import Rehearsal
from tests.support import (
    assert_identical,
    assert_ran_compiled,
    both_modes,
    clone_params,
    make_grads,
    make_params,
    run_steps,
    snapshot,
)
from tests.table import BY_NAME, MAIN, over, worker_group

ADAMW = BY_NAME["adamw"]
with_adamw = worker_group(ADAMW)


def weights(params):
    return [p.detach().clone() for p in params]


def check_average(config, params, compile=False):
    model = nn.ParameterList(params)
    reference = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.7))
    opt = config.build(config.groups(params), compile, ema_decay=0.7)
    # Even steps lack some gradients, and the average of those weights must move all the same.
    for step in (0, 1, 2, 2, 3, 4, 4):
        run_steps(config, opt, params, [step])
        reference.update_parameters(model)
        before = weights(params)
        with opt.ema_weights():
            torch.testing.assert_close(weights(params), weights(reference.parameters()))
        assert_identical(weights(params), before)
    return opt


@over(MAIN)
def test_the_average_is_torchs(config, device):
    check_average(config, make_params(device=device))


@with_adamw
def test_the_compiled_average(device):
    assert_ran_compiled(check_average(ADAMW, mixed_params(device, torch.float32), compile=True))


def test_the_average_of_bf16_weights_is_float32_whatever_the_state_bits():
    (p,) = params = make_params([(70, 80)], torch.bfloat16)
    opt = ADAMW.build(params, ema_decay=0.999, state_bits=8, precision="master")
    expected = None
    for step in (1, 3, 5):
        run_steps(ADAMW, opt, params, [step])
        master = opt.state[p]["master_weight"]
        expected = master.clone() if expected is None else expected.lerp(master, 0.001)
    torch.testing.assert_close(opt.state[p]["weight_ema"], expected)


@over(["adamw", "lars-adamw"])
def test_weights_return_after_an_exception_and_a_step_inside_is_refused(config):
    params = make_params()
    opt = config.build(params, ema_decay=0.5)
    run_steps(config, opt, params, range(3))
    with refused(opt, RuntimeError, r"inside `with optimizer.ema_weights"), opt.ema_weights():
        with opt.ema_weights():
            pass
        opt.step()
    opt.step()


def test_the_average_resumes_and_starts_afresh_from_a_checkpoint_without_one():
    params = make_params()
    opt = ADAMW.build(params, ema_decay=0.7)
    run_steps(ADAMW, opt, params, range(3))
    resumed = ADAMW.build(copies := clone_params(params))
    resumed.load_state_dict(through_file(opt.state_dict()))
    run_steps(ADAMW, opt, params, range(3, 5))
    run_steps(ADAMW, resumed, copies, range(3, 5))
    assert_identical(snapshot(resumed), snapshot(opt))

    theirs = ADAMW.build_torch(copies)
    run_steps(ADAMW, theirs, copies, [1])
    opt.load_state_dict(theirs.state_dict())
    run_steps(ADAMW, opt, params, [3])
    torch.testing.assert_close([opt.state[p]["weight_ema"] for p in params], weights(params))


def test_a_replay_advances_the_average_and_a_skipped_step_leaves_it():
    runs = []
    for params in (make_params(), make_params()):
        opt = ADAMW.build(params, ema_decay=0.7, track_norms=True, skip_nonfinite=True)
        runs.append(StaticRun(ADAMW, opt, params))
        runs[-1].step()
    replayed, ordinary = runs
    with (recording := Rehearsal()).recording():
        replayed.step()
    recording.replay()
    ordinary.step(), ordinary.step()
    replayed.grads[0][0, 0] = torch.inf
    recording.replay()
    assert_identical(snapshot(replayed.opt), snapshot(ordinary.opt))
    assert replayed.opt.state_dict()["param_groups"][0]["ema_updates"] == 3


@with_adamw
@both_modes
def test_norms_by_name(device, compile):
    params = mixed_params(device, torch.float32)
    named = {f"layer{index}": p for index, p in enumerate(params)}
    opt = co.AdamW(named.items(), lr=0.1, compile=compile, track_norms=True, max_grad_norm=0.1)
    before = weights(params)
    ADAMW.step(opt, params, make_grads(params, 0, missing=[0]))
    expected = {
        name: {"grad": p.grad, "update": p.detach() - old, "weight": p.detach()}
        for (name, p), old in zip(named.items(), before, strict=True)
        if p.grad is not None
    }
    expected = {
        name: {k: v.double().norm() for k, v in own.items()} for name, own in expected.items()
    }
    torch.testing.assert_close(opt.norms, expected, rtol=1e-4, atol=0)
    if compile:
        assert_ran_compiled(opt)


@over(MAIN)
def test_tracking_changes_no_weight(config):
    plain, tracked = make_params(), make_params()
    for params, extras in ((plain, {}), (tracked, {"track_norms": True})):
        opt = config.build(params, **extras)
        run_steps(config, opt, params, [1, 3])
    torch.testing.assert_close(tracked, plain, rtol=1e-12, atol=1e-12)
    found = [opt.norms[index]["weight"] for index in range(len(tracked))]
    torch.testing.assert_close(found, [p.detach().norm() for p in tracked])


def test_asking_without_the_keyword_names_it():
    opt = ADAMW.build(make_params())
    with pytest.raises(RuntimeError, match="track_norms=True"):
        _ = opt.norms
    with pytest.raises(RuntimeError, match="ema_decay"), opt.ema_weights():
        pass
    with pytest.raises(ValueError, match="ema_decay must be at least 0 and at most 1"):
        ADAMW.build(make_params(), ema_decay=1.5)


def test_sums_that_are_only_kept_are_taken_from_the_old_values_in_the_pass_that_writes():
    def rule(x):
        new = x.weight - x.grad
        for name, terms in dict(before=x.weight, after=new).items():
            x.state(name, per="tensor")
            x.store(**{name: x.sum(terms)})
        return new

    p = nn.Parameter(torch.full((5,), 3.0))
    p.grad = torch.ones(5)
    opt = co.RuleOptimizer([p], rule, {}, compile=False)
    opt.step()
    assert (opt.state[p]["before"], opt.state[p]["after"]) == (15, 10)
    (cohort,) = opt._engine.planner.plan.cohorts
    assert [stage.scope for stage in cohort.program.stages] == ["element", "tensor"]


def test_norms_that_a_log_keeps_stay_as_they_were():
    weight = torch.zeros(4, requires_grad=True)
    opt = co.SGD([weight], lr=0.5, max_grad_norm=100.0, track_norms=True, compile=False)
    log = []
    for size in (1.0, 2.0):
        weight.grad = torch.full((4,), size)
        opt.step()
        log.append([opt.grad_norm, *opt.norms[0].values()])
    assert [[norm.item() for norm in norms] for norms in log] == [[2, 2, 1, 1], [4, 4, 2, 3]]
