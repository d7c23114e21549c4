"""`max_grad_norm`, `skip_nonfinite` and GradScaler."""

import pytest
import torch

import compiled_optim as co
from compiled_optim.devices import KINDS
from tests.graphs.replay import no_host_sync
from tests.support import (
    SHAPES,
    TOLERANCE,
    assert_identical,
    assert_matches,
    both_modes,
    clone_params,
    make_grads,
    make_params,
    run_steps,
    set_grads,
    snapshot,
    step_inputs,
)
from tests.table import BY_NAME, MAIN, STATE_KINDS, STEP_KINDS, TABLE, over, with_extras


@pytest.fixture
def params(device, monkeypatch):
    monkeypatch.setattr(KINDS[device.type], "large", 1024)
    return make_params([*SHAPES, (37, 33)], torch.float32, device)


def assert_clips_like_torch(config, params, compile, limit=12.0):
    copies = clone_params(params)
    ours = config.build(config.groups(params), compile, max_grad_norm=limit)
    plain = config.build(config.groups(copies))
    norms = []
    for step in range(4):
        grads, loss = step_inputs(params, step)
        config.step(ours, params, grads, loss)
        set_grads(copies, grads)
        norms.append(torch.nn.utils.clip_grad_norm_(copies, limit))
        config.step(plain, copies, [p.grad for p in copies], loss)
        torch.testing.assert_close(ours.grad_norm, norms[-1].float())
        assert_identical([p.grad for p in params], grads)
    assert min(norms) < limit < max(norms)
    assert ours.compiled == compile
    assert_matches(ours, plain, TOLERANCE[torch.float32])


@over(with_extras(STEP_KINDS), exhaustive=with_extras(TABLE))
def test_max_grad_norm_equals_clipping_then_stepping(config, params):
    assert_clips_like_torch(config, params, compile=False)


@pytest.mark.slow
@over(["adamw", "sgdlars"])
def test_max_grad_norm_compiled(config, params):
    assert_clips_like_torch(config, params, compile=True)


def test_the_norm_spans_dtypes(params):
    params[0].data = params[0].data.double()
    assert_clips_like_torch(BY_NAME["adamw"], params, compile=False)


def assert_skips(config, params, compile, bad, at_step):
    copies = clone_params(params)
    ours, plain = (config.build(p, compile, skip_nonfinite=True) for p in (params, copies))
    run_steps(config, ours, params, range(at_step))
    grads = make_grads(params, 9)
    for place in (0, -1):
        spoilt = [grad.clone() for grad in grads]
        spoilt[place][-1, -1] = bad
        config.step(ours, params, spoilt, loss=bad)
    assert ours.skipped_steps == 2
    run_steps(config, ours, params, range(at_step, 4))
    run_steps(config, plain, copies, range(4))
    assert_identical(snapshot(ours), snapshot(plain))
    assert (ours.skipped_steps, plain.skipped_steps) == (2, 0)


@over(with_extras(STEP_KINDS + STATE_KINDS), exhaustive=with_extras(TABLE))
@pytest.mark.parametrize(("bad", "at_step"), [(torch.nan, 0), (-torch.inf, 2)])
def test_a_nonfinite_step_leaves_no_trace_but_its_count(config, params, bad, at_step):
    assert_skips(config, params, False, bad, at_step)


@pytest.mark.slow
@over(["lamb"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_skipping_compiled(config, params, bad):
    assert_skips(config, params, True, bad, 2)


def test_a_finite_gradient_whose_square_overflows_is_not_skipped():
    (p,) = make_params([(3,)], torch.float32)
    opt = co.SGD([p], lr=1.0, skip_nonfinite=True, compile=False)
    p.grad = torch.full_like(p, 1e30)
    opt.step()
    assert opt.skipped_steps == 0
    assert (p < -1e29).all()


@over(with_extras(STEP_KINDS), exhaustive=with_extras(MAIN))
@pytest.mark.parametrize("fused", [False, True], ids=["as-any-optimizer", "fused"])
@pytest.mark.parametrize("unscale_first", [False, True], ids=["step", "unscale-then-step"])
def test_grad_scaler(config, params, device, fused, unscale_first):
    copies = clone_params(params)
    ours = config.build(params, fused_unscale=fused, max_grad_norm=5.0)
    plain = config.build(copies, max_grad_norm=5.0)
    scaler = torch.amp.GradScaler(device.type, init_scale=256.0)
    arguments = {"loss": 1.0} if config.needs_loss else {}
    for step in range(4):
        grads = make_grads(params, step)
        if step == 1:
            grads[2][0] = torch.inf
        else:
            config.step(plain, copies, grads)
        set_grads(params, scaler.scale(grads))
        with no_host_sync(device if fused else torch.device("cpu")):
            if unscale_first:
                scaler.unscale_(ours)
            scaler.step(ours, **arguments)
            scaler.update()
    assert scaler.get_scale() == 128
    assert ours.skipped_steps == int(fused)
    assert_matches(ours, plain, tolerance=0)


@both_modes
@pytest.mark.xdist_group("Adam")
def test_the_limit_may_change_between_steps(compile):
    (p,) = make_params([(4,)], torch.float32)
    opt = co.AdamW([p], betas=(0, 0), max_grad_norm=1.0, compile=compile)
    p.grad = torch.full_like(p, 5.0)
    for limit in (1.0, 4.0):
        opt.max_grad_norm = limit
        opt.step()
        torch.testing.assert_close(opt.state[p]["exp_avg"].norm(), torch.tensor(limit))
    opt.max_grad_norm = -1
    with pytest.raises(ValueError, match="max_grad_norm"):
        opt.step()
