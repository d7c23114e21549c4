"""Runs the scripts in docs/examples, and checks what they claim."""

import runpy
from pathlib import Path
from statistics import fmean

import pytest
import torch

import compiled_optim as co
from tests.integrations.common import one_worker, transfer
from tests.support import (
    assert_identical,
    assert_ran_compiled,
    clone_params,
    make_grads,
    make_params,
    set_grads,
    snapshot,
)

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
OPTIMIZERS = [
    name
    for name in co.__all__
    if isinstance(cls := getattr(co, name), type)
    and issubclass(cls, torch.optim.Optimizer)
    and cls is not co.RuleOptimizer
]

pytestmark = pytest.mark.usefixtures("eager")


def load(name, **options):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"), **options)


def test_ademamix_fits_a_line(capsys):
    load("ademamix", run_name="__main__")
    first, *_, last = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert last < first / 20


@pytest.mark.slow
def test_ademamix_compiles_matches_a_plain_loop_and_resumes(device):
    def start():
        params = make_params([(5, 3), (), (300, 300)], torch.float32, device)
        return params, ademamix(params, 0.01, (0.5, 0.75, 0.9), weight_decay=0.1, compile=True)

    def train(params, opt, steps):
        for step in steps:
            set_grads(params, make_grads(params, step))
            opt.step()

    ademamix = load("ademamix")["AdEMAMix"]
    params, opt = start()
    expected = [param.detach() for param in clone_params(params)]
    moments = [[torch.zeros_like(param) for _ in range(3)] for param in expected]
    for t in range(1, 7):
        for p, (m, slow, v), g in zip(expected, moments, make_grads(params, t - 1), strict=True):
            m.lerp_(g, 0.5), slow.lerp_(g, 0.1), v.lerp_(g * g, 0.25)
            spread = (v / (1 - 0.75**t)).sqrt() + 1e-8
            p.mul_(1 - 0.01 * 0.1).addcdiv_(m / (1 - 0.5**t) + 5 * slow, spread, value=-0.01)

    train(params, opt, range(3))
    other_params, resumed = start()
    transfer([torch.nn.ParameterList(params), opt], [torch.nn.ParameterList(other_params), resumed])
    train(params, opt, range(3, 6))
    train(other_params, resumed, range(3, 6))

    assert_ran_compiled(opt)
    torch.testing.assert_close(params, expected)
    kept = [[opt.state[param][key] for key in ("fast", "slow", "square")] for param in params]
    torch.testing.assert_close(kept, moments)
    assert_identical(snapshot(resumed), snapshot(opt))


@pytest.mark.slow
def test_rescaling_repairs_the_initialisation():
    without, rescaled = load("rescale_init")["main"]()
    assert rescaled[0] < 6 < 1000 < without[0]
    assert fmean(rescaled[-30:]) < 0.8 * min(rescaled[0], fmean(without[-30:]))


def test_the_example_builds_every_optimizer():
    example = load("every_optimizer")
    for name in OPTIMIZERS:
        optimizer = example["OPTIMIZERS"][name](example["Transformer"](8, 1))
        assert type(optimizer) is getattr(co, name)


# The example sets each of these up, or steps it, in a way of its own.
DISTINCT = ["AdamW", "AGC", "Muon", "DeltaAdaGrad", "Adalite", "RescaleAdam", "AdamWScheduleFree"]
OTHERS = [
    pytest.param(name, marks=pytest.mark.exhaustive) for name in OPTIMIZERS if name not in DISTINCT
]


@pytest.mark.slow
@pytest.mark.parametrize("name", DISTINCT + OTHERS)
def test_each_optimizer_lowers_the_loss(name):
    example = load("every_optimizer")
    before, after = example["train"](name)
    assert after < before - (0.1 if name == "RescaleAdam" else 1.5)


@pytest.mark.slow
def test_a_captured_step_trains(device):
    losses = load("cuda_graph")["main"](device)
    assert losses[-1] < losses[0] - 2


@pytest.mark.slow
@one_worker
def test_distilgpt2_follows_torchs_loss_curve():
    theirs, ours = load("finetune_distilgpt2")["main"](batches=2, epochs=2)
    assert ours == pytest.approx(theirs, abs=1e-3)
    assert fmean(ours[2:]) < fmean(ours[:2]) - 0.3


def shampoo_by_hand(weight, grads, lr=0.01, betas=(0.9, 0.99), epsilon=1e-4, period=3):
    (beta1, beta2), m, v, roots = betas, 0, 0, None
    factors = [0] * weight.dim()
    for t, g in enumerate(grads, 1):
        m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g * g
        direction = m / (1 - beta1**t)
        update = direction / ((v / (1 - beta2**t)).sqrt() + 1e-10)
        for dim in range(g.dim()):
            rows = g.movedim(dim, 0).reshape(g.shape[dim], -1)
            factors[dim] = beta2 * factors[dim] + (1 - beta2) * rows @ rows.T
        if t % period == 0 and g.dim() > 1:
            shifted = (c / (1 - beta2**t) + epsilon * torch.eye(len(c)).double() for c in factors)
            roots = [u * s ** (-1 / (2 * g.dim())) @ u.T for u, s, _ in map(torch.svd, shifted)]
        for dim, root in enumerate(roots or ()):
            direction = torch.tensordot(root, direction, ([1], [dim])).movedim(0, dim)
        update = direction * update.norm() / direction.norm() if roots else update
        weight = weight - lr * (update + 0.1 * weight)
    return weight


def test_shampoo_matches_a_float64_loop():
    params = make_params([(5, 3), (5, 3), (7,), (2, 3, 4), (4, 4)])
    start, grads = clone_params(params), [make_grads(params, step) for step in range(8)]
    options = dict(epsilon=1e-4, weight_decay=0.1, precondition_frequency=3)
    opt = load("shampoo")["Shampoo"](params, **options)
    for own in grads:
        set_grads(params, own)
        opt.step()
    for param, first, *own in zip(params, start, *grads, strict=True):
        torch.testing.assert_close(param, shampoo_by_hand(first, own), rtol=0, atol=1e-10)


@pytest.mark.slow
def test_shampoo_fits_a_line(capsys):
    load("shampoo", run_name="__main__")
    first, *_, last = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert last < first / 20
