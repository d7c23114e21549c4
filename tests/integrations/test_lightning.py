"""Lightning, which steps with a closure and puts a class of its own around the optimizer."""

from functools import partial

import pytest
import torch

import compiled_optim as co
from tests.integrations.common import one_worker, weights
from tests.integrations.switching import steps_taken
from tests.support import assert_identical, assert_ran_compiled, snapshot
from tests.table import BY_NAME, MAIN, STEP_KINDS, over

pytestmark = [
    one_worker,
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:.*does not have many workers"),
    pytest.mark.filterwarnings("error:Detected call of `lr_scheduler.step"),
]
MIXED = dict(precision="bf16-mixed", gradient_clip_val=0.5, accumulate_grad_batches=2)


@pytest.fixture
def fit():
    # Imported late, so that collecting the tests stays quick.
    from tests.integrations.lightning_run import fit

    return fit


def assert_resumes(fit, build, path, **options):
    full = fit(build, **options)
    assert sum(full.losses[-4:]) < sum(full.losses[:4])
    fit(build, epochs=2, save=path / "pause.ckpt", **options)
    resumed = fit(build, resume=path / "pause.ckpt", **options)
    assert len(resumed.losses) < len(full.losses)
    assert_identical(snapshot(resumed.opt), snapshot(full.opt))
    return full


def after_backward(configs):
    return [config for config in configs if not config.in_backward]


@over(after_backward(STEP_KINDS), exhaustive=after_backward(MAIN), grouped=False)
def test_mixed_precision_with_clipping_resumes(fit, config, tmp_path):
    assert assert_resumes(fit, config.build, tmp_path, **MIXED).output_dtype == torch.bfloat16


@over(["overlap-sgd", "adalite"], grouped=False)
def test_stepping_in_backward_resumes(fit, config, tmp_path):
    assert_resumes(fit, config.build, tmp_path, precision="bf16-mixed")


def test_a_compiled_wrapper_resumes(fit, tmp_path):
    config = BY_NAME["sgdlars"]
    full = assert_resumes(fit, partial(config.build, compile=True), tmp_path, **MIXED)
    assert_ran_compiled(full.opt)
    assert full.losses == pytest.approx(fit(config.build, **MIXED).losses, rel=2e-2)


@over(["adamw", "sgd"], grouped=False)
def test_matches_torch(fit, config):
    ours, theirs = (
        fit(build, gradient_clip_val=0.1) for build in (config.build, config.build_torch)
    )
    torch.testing.assert_close(weights(ours), weights(theirs))


def test_enable_switches_it_and_torch_resumes(fit, tmp_path):
    run = partial(fit, BY_NAME["adamw"].build_torch, gradient_clip_val=0.1)
    with co.enable(compile=False):
        paused = run(epochs=2, save=tmp_path / "pause.ckpt")
    assert steps_taken(paused.opt)
    torch.testing.assert_close(weights(run(resume=tmp_path / "pause.ckpt")), weights(run()))


@over(["sgdlars", "agc-sgd"], grouped=False)
def test_a_wrapper_sees_the_gradient_that_lightning_has_clipped(fit, config):
    outside = fit(config.build, gradient_clip_val=0.1)
    inside = fit(partial(config.build, max_grad_norm=0.1))
    assert inside.opt.grad_norm > 0.1
    torch.testing.assert_close(weights(inside), weights(outside))
