"""Kron against timm's: on the same probes by its weights, and on its own by its loss."""

import inspect
import sys
from unittest import mock

import pytest
import torch
from torch import nn

import compiled_optim as co
from compiled_optim.compiler.draws import BatchNoise
from compiled_optim.rules.kron_schedule import schedule_for
from tests.optimizers.references import from_timm, train
from tests.support import assert_identical, assert_near, make_params, params_of, snapshot

SHAPES = [(5, 3), (7,), (2, 3, 2, 2), (4, 2, 4), (), (4, 1), (5, 3), (20, 17), (3, 390)]
_DECAY = dict(lr=0.01, weight_decay=0.1)
CASES = {
    "default": {},
    "decay": _DECAY | dict(momentum=0.5, precond_lr=0.3, precond_init_scale=0.4),
    "decoupled": _DECAY | dict(decoupled_decay=True, corrected_weight_decay=True),
    "raw gradient": dict(momentum_into_precond_update=False, preconditioner_update_probability=0.4),
    "scheduled": dict(preconditioner_update_probability=lambda n: 1 / (1 + n // 3)),
    "limits": dict(max_size_triangular=4, min_ndim_triangular=1),
    "flattened": dict(flatten=True),
    "flattened in the middle": dict(flatten=True, flatten_start_dim=1, flatten_end_dim=-2),
    **{mode: dict(memory_save_mode=mode) for mode in ("one_diag", "smart_one_diag", "all_diag")},
}


@pytest.fixture(scope="module")
def timms():
    """Its class, without the torch.compile of its products, which would take minutes."""
    cls = from_timm("kron", "Kron")
    with mock.patch.object(sys.modules[cls.__module__], "has_dynamo", False):
        yield cls


def test_arguments_and_defaults(timms):
    ours, theirs = (
        [(a.name, a.default) for a in inspect.signature(cls).parameters.values()]
        for cls in (co.Kron, timms)
    )
    assert ours[:-1] == [(name, None if name == "flatten" else value) for name, value in theirs]


@pytest.mark.slow
@pytest.mark.parametrize("options", CASES.values(), ids=CASES)
def test_on_given_probes_it_is_timms(timms, options, monkeypatch):
    def probe(shape, **_):
        return (torch.arange(torch.Size(shape).numel()).double() + step).sin().view(shape)

    shapes = [s for s in SHAPES if s or "memory_save_mode" not in options]
    ours = co.Kron(make_params(shapes), compile=False, **options)
    theirs = timms(make_params(shapes), **options)
    monkeypatch.setattr(
        BatchNoise, "normal", lambda self, *shape: probe(shape).expand(len(self._keys), *shape)
    )
    for step in range(10):
        train(ours, params_of(ours), [step])
        with mock.patch.object(sys.modules[timms.__module__], "torch", Given(probe)):
            train(theirs, params_of(theirs), [step])
    for p, q, start in zip(params_of(ours), params_of(theirs), make_params(shapes), strict=True):
        assert_near(p - start, q - start, 1e-5, "a weight's change")  # timm solves in float32


class Given:
    """torch, but for `randn`."""

    def __init__(self, randn):
        self.randn = randn

    def __getattr__(self, name):
        return getattr(torch, name)


@pytest.mark.slow
def test_the_usual_schedule_is_timms(timms):
    probability = sys.modules[timms.__module__].precond_update_prob_schedule
    fits = [0]
    for n in range(1, 4500):
        fits += [n] * bool(n - fits[-1] >= 1 / probability(n - 1))
    assert [*filter(schedule_for(None), range(1, 4500))] == fits[1:]


def final_loss(build, seed, **options):
    """Of a regression whose inputs have very unlike scales, which SGD would hardly move."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(12, 16), nn.Tanh(), nn.Linear(16, 4))
    inputs = (
        torch.randn(256, 12) * torch.logspace(0, -2, 12) @ torch.linalg.qr(torch.randn(12, 12)).Q
    )
    targets = (inputs @ torch.randn(12, 4)).sin()
    opt = build(model.parameters(), lr=0.01, **options)
    for step in range(150):
        opt.param_groups[0]["lr"] = 0.01 * (1 - step / 150)
        opt.zero_grad()
        loss = (model(inputs) - targets).square().mean()
        loss.backward()
        opt.step()
    return loss.item()


@pytest.mark.slow
def test_on_its_own_probes_it_reaches_timms_loss(timms, monkeypatch):
    monkeypatch.setenv("COMPILED_OPTIM_COMPILE", "0")
    ours, theirs = (sum(final_loss(cls, seed) for seed in range(2)) for cls in (co.Kron, timms))
    assert ours == pytest.approx(theirs, rel=0.15)
    assert ours < final_loss(co.Kron, 0, precond_lr=0.0)


def test_narrow_factors_and_momentum_are_kept_so_and_follow_the_wide_ones():
    narrow = dict(mu_dtype=torch.bfloat16, precond_dtype=torch.bfloat16)
    moves = []
    for options in ({}, narrow):
        (p,), (start,) = (make_params([(20, 17)], torch.float32) for _ in range(2))
        opt = co.Kron([p], compile=False, **options)
        train(opt, [p], range(1, 6))
        moves.append(p - start)
    assert {opt.state[p][key].dtype for key in ("momentum_buffer", "Q_0")} == {torch.bfloat16}
    assert (moves[1] - moves[0]).norm() < 0.05 * moves[0].norm()


def test_stochastic_decay_has_the_mean_of_the_plain_one():
    params = [nn.Parameter(torch.ones(2)) for _ in range(400)]
    for p in params:
        p.grad = torch.zeros(2)
    co.Kron(params, 1.0, weight_decay=0.1, stochastic_weight_decay=True, compile=False).step()
    decays = 1 - torch.stack(params).detach()
    assert torch.equal(decays[:, 0], decays[:, 1]) and 0 <= decays.min() < decays.max() <= 0.2
    assert decays.mean() == pytest.approx(0.1, abs=0.01) and decays.std() > 0.05


@pytest.mark.slow
@pytest.mark.parametrize(("probability", "replays"), [(1.0, 10), (0.3, 7)])
def test_graphed_steps_equal_plain_ones(probability, replays, device, counts):
    def run(wrap):
        params = make_params([(4, 3), (4, 3), (5,)], device=device)
        opt = co.Kron(params, preconditioner_update_probability=probability, compile=False)

        def update():
            opt.zero_grad()
            sum(p.sin().sum() for p in params).backward()
            opt.step()

        step = wrap(update)
        for _ in range(14):
            step()
        return snapshot(opt)

    assert_identical(run(lambda update: co.graphed(update, rehearse=True)), run(lambda f: f))
    assert counts["captures"] == 1 and counts["replays"] >= replays - 2


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("preconditioner_update_probability", 0.0),
        ("memory_save_mode", "two_diag"),
        ("precond_dtype", torch.int8),
        ("max_size_triangular", 2.5),
        ("momentum", 1.0),
    ],
)
def test_a_bad_option_is_refused_by_name(option, value):
    with pytest.raises(ValueError, match=option):
        co.Kron(make_params(), compile=False, **{option: value})
