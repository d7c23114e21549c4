"""Runs the scripts in docs/examples, and checks what they claim."""

import runpy
from pathlib import Path
from statistics import fmean

import pytest
import torch

import compiled_optim as co
from tests.frameworks.common import one_worker, transfer
from tests.support import (
    assert_identical,
    assert_ran_compiled,
    clone_params,
    make_grads,
    make_params,
    snapshot,
)
from tests.table import set_grads

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
OPTIMIZERS = [
    name
    for name in co.__all__
    if isinstance(cls := getattr(co, name), type)
    and issubclass(cls, torch.optim.Optimizer)
    and cls is not co.RuleOptimizer
]


@pytest.fixture(autouse=True)
def eagerly(monkeypatch):
    monkeypatch.setenv("COMPILED_OPTIM_COMPILE", "0")


def load(name, **options):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"), **options)


def test_lion_fits_a_line(capsys):
    load("lion", run_name="__main__")
    first, *_, last = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert last < first / 20


def test_lion_compiles_matches_a_plain_loop_and_resumes(device):
    def start():
        params = make_params([(5, 3), (), (300, 300)], torch.float32, device)
        return params, lion(params, lr=0.01, betas=(0.5, 0.75), weight_decay=0.1, compile=True)

    def train(params, opt, steps):
        for step in steps:
            set_grads(params, whole_grads(step))
            opt.step()

    def whole_grads(step):
        # With these betas the moments are then exact, so rounding cannot flip a sign.
        return [(10 * grad).round() for grad in make_grads(params, step)]

    lion = load("lion")["Lion"]
    params, opt = start()
    expected = [param.detach() for param in clone_params(params)]
    moments = [torch.zeros_like(param) for param in expected]
    for step in range(6):
        for p, m, g in zip(expected, moments, whole_grads(step), strict=True):
            p.mul_(1 - 0.01 * 0.1).sub_(0.01 * (m + g).sign())
            m.mul_(0.75).add_(0.25 * g)

    train(params, opt, range(3))
    other_params, resumed = start()
    transfer([torch.nn.ParameterList(params), opt], [torch.nn.ParameterList(other_params), resumed])
    train(params, opt, range(3, 6))
    train(other_params, resumed, range(3, 6))

    assert_ran_compiled(opt)
    torch.testing.assert_close(params, expected)
    assert_identical([opt.state[param]["exp_avg"] for param in params], moments)
    assert_identical(snapshot(resumed), snapshot(opt))


def test_rescaling_repairs_the_initialisation():
    without, rescaled = load("rescale_init")["main"]()
    assert rescaled[0] < 6 < 1000 < without[0]
    assert fmean(rescaled[-30:]) < 0.8 * min(rescaled[0], fmean(without[-30:]))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_lowers_the_loss(name):
    example = load("every_optimizer")
    assert type(example["OPTIMIZERS"][name](example["Transformer"](8, 1))) is getattr(co, name)
    before, after = example["train"](name)
    assert after < before - (0.1 if name == "RescaleAdam" else 1.5)


def test_a_captured_step_trains(device):
    losses = load("cuda_graph")["main"](device)
    assert losses[-1] < losses[0] - 2


@one_worker
def test_distilgpt2_follows_torchs_loss_curve():
    theirs, ours = load("finetune_distilgpt2")["main"](batches=2, epochs=2)
    assert ours == pytest.approx(theirs, abs=1e-3)
    assert fmean(ours[2:]) < fmean(ours[:2]) - 0.3
