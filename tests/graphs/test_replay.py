"""What can be checked of capture without a GPU."""

import pytest
import torch

from compiled_optim._torch import private
from compiled_optim.devices import KINDS
from compiled_optim.kernels import loader
from tests.graphs.replay import HostRead, Recording, StaticRun
from tests.support import SHAPES, assert_identical, assert_ran_compiled, make_params, snapshot
from tests.table import BY_NAME, MAIN, STEP_KINDS, TABLE, over, with_extras


def capturable(configs):
    return [config for config in configs if not (config.foreign or config.is_periodic)]


@pytest.fixture(autouse=True)
def both_kinds_of_batch(monkeypatch):
    monkeypatch.setattr(KINDS["cpu"], "large", 1024)


def replayed_and_ordinary(config, build, dtype=torch.float32):
    runs = []
    for _ in range(2):
        params = make_params([*SHAPES, (37, 33)], dtype)
        runs.append(StaticRun(config, build(config.groups(params)), params, missing=[1]))
        getattr(runs[-1].opt, "prepare", runs[-1].step)()
    replayed, ordinary = runs
    sync = getattr(replayed.opt, "sync_hyperparameters", lambda: None)

    replayed.feed(1)
    replayed.schedule(1)
    sync()
    with Recording() as recording:
        replayed.step()
    for number in range(2, 6):
        replayed.feed(number)
        replayed.schedule(number)
        sync()
        recording.replay()
    ordinary.ordinary(range(1, 6))
    return snapshot(replayed.opt), snapshot(ordinary.opt)


@over(capturable(MAIN), exhaustive=capturable(TABLE))
def test_replaying_one_steps_calls_equals_ordinary_steps(config):
    assert_identical(*replayed_and_ordinary(config, config.build))


@over(capturable(with_extras(STEP_KINDS)), exhaustive=capturable(with_extras(MAIN)))
@pytest.mark.parametrize("precision", ["stochastic", "master"])
def test_the_extras_replay_too(config, precision):
    def build(groups):
        return config.build(groups, max_grad_norm=1.0, skip_nonfinite=True, precision=precision)

    assert_identical(*replayed_and_ordinary(config, build, torch.bfloat16))


def test_the_proof_fails_for_torch_sgd_with_a_float_lr():
    config = BY_NAME["sgd-plain"]
    replayed, ordinary = replayed_and_ordinary(config, config.build_torch)
    with pytest.raises(AssertionError, match="not equal"):
        assert_identical(replayed, ordinary)


def test_the_proof_catches_the_host_read_of_torch_adamw():
    config = BY_NAME["adamw"]
    with pytest.raises(HostRead, match="_local_scalar_dense"):
        replayed_and_ordinary(config, config.build_torch)


def test_a_replay_follows_a_tensor_lr_without_a_sync():
    config, results = BY_NAME["lamb"], []
    for replay in (True, False):
        params, lr = make_params(), torch.tensor(0.1)
        run = StaticRun(config, config.build(params, lr=lr), params)
        run.step()
        with Recording() as recording:
            run.step()
        lr.fill_(0.7)
        if replay:
            recording.replay()
        else:
            run.step()
        results.append(snapshot(run.opt))
    assert_identical(*results)


@pytest.mark.slow
@over([config for config in STEP_KINDS if config in MAIN], exhaustive=MAIN)
def test_a_schedule_needs_no_new_kernel_and_dynamo_stays_out_of_this_process(config):
    params, graphs = make_params([*SHAPES, (37, 33)], torch.float32), private.dynamo_compile_count()
    run = StaticRun(config, config.build(params, compile=True), params)
    run.ordinary([0])
    loaded = loader.kernel_count()
    run.ordinary(range(1, 6))
    assert_ran_compiled(run.opt)
    assert (loader.kernel_count(), private.dynamo_compile_count()) == (loaded, graphs)
