"""`ema_decay` beside torch's AveragedModel."""

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from tests.checkpoints.files import through_file
from tests.engine.models import mixed_params, refused
from tests.graphs.replay import StaticRun
from tests.graphs.simulation import Rehearsal
from tests.support import (
    assert_identical,
    assert_ran_compiled,
    clone_params,
    copy_weights,
    make_params,
    run_steps,
    snapshot,
)
from tests.table import BY_NAME, MAIN, STATE_KINDS, over, worker_group

ADAMW = BY_NAME["adamw"]
with_adamw = worker_group(ADAMW)


def check_average(config, params, compile=False):
    model = nn.ParameterList(params)
    reference = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.7))
    opt = config.build(config.groups(params), compile, ema_decay=0.7)
    # Even steps lack some gradients, and the average of those weights must move all the same.
    for step in (0, 1, 2, 2, 3, 4, 4):
        run_steps(config, opt, params, [step])
        reference.update_parameters(model)
        before = copy_weights(params)
        with opt.ema_weights():
            torch.testing.assert_close(copy_weights(params), copy_weights(reference.parameters()))
        assert_identical(copy_weights(params), before)
    return opt


@over(STATE_KINDS, exhaustive=MAIN)
def test_the_average_is_torchs(config, device):
    check_average(config, make_params(device=device))


@pytest.mark.slow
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
    copies = clone_params(params)
    resumed = ADAMW.build(copies)
    resumed.load_state_dict(through_file(opt.state_dict()))
    run_steps(ADAMW, opt, params, range(3, 5))
    run_steps(ADAMW, resumed, copies, range(3, 5))
    assert_identical(snapshot(resumed), snapshot(opt))

    theirs = ADAMW.build_torch(copies)
    run_steps(ADAMW, theirs, copies, [1])
    opt.load_state_dict(theirs.state_dict())
    run_steps(ADAMW, opt, params, [3])
    torch.testing.assert_close([opt.state[p]["weight_ema"] for p in params], copy_weights(params))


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
    ordinary.step()
    ordinary.step()
    replayed.grads[0][0, 0] = torch.inf
    recording.replay()
    assert_identical(snapshot(replayed.opt), snapshot(ordinary.opt))
    assert replayed.opt.state_dict()["param_groups"][0]["ema_updates"] == 3


def test_asking_without_the_keyword_names_it():
    opt = ADAMW.build(make_params())
    with pytest.raises(RuntimeError, match="ema_decay"), opt.ema_weights():
        pass
    with pytest.raises(ValueError, match="ema_decay must be at least 0 and at most 1"):
        ADAMW.build(make_params(), ema_decay=1.5)
