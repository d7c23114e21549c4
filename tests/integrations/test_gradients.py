"""Clipping, unscaling and zeroing under `enable`, and our own `clip_grad_norm_`."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.flop_counter import FlopCounterMode

import compiled_optim as co
from compiled_optim.engine.gradient_rule import GradientTables

pytestmark = pytest.mark.slow

SHAPES = [(5, 7), (3,), (), (70, 90), (2, 3, 4, 5)]


@pytest.fixture
def launches(monkeypatch, native_tracker):
    """For each run of our kernels, whether the native loop took the gradients."""
    found, launch = [], GradientTables.launch

    def counted(self, numbers, held):
        assert self.engine.compiled
        found.append(not isinstance(held, list))
        return launch(self, numbers, held)

    monkeypatch.setattr(GradientTables, "launch", counted)
    return found


def make_params(seed=0, dtypes=(torch.float32,), device="cpu"):
    """With one in channels-last order, a frozen one and one that has no gradient."""
    torch.manual_seed(seed)
    values = [torch.randn(s).to(device, dtypes[i % len(dtypes)]) for i, s in enumerate(SHAPES)]
    values[-1] = values[-1].contiguous(memory_format=torch.channels_last)
    params = [nn.Parameter(value) for value in values]
    for param in params:
        param.grad = param.detach() * 3
    idle = [nn.Parameter(torch.ones(4, device=device), requires_grad=r) for r in (False, True)]
    return [*params, *idle[: 2 if dtypes[0] == torch.float32 else 1]]


def grads_of(params):
    return [param.grad for param in params]


@pytest.mark.parametrize(
    "dtypes", [[torch.float32], [torch.bfloat16], [torch.float32, torch.bfloat16]], ids=str
)
def test_clipping_gives_torchs_results(dtypes, device, launches):
    for seed, limit in enumerate([1.0, 1e6, 0, torch.inf, torch.tensor(2.0)]):
        ours, theirs = (make_params(seed, dtypes, device) for _ in range(2))
        versions = ours[0]._version, ours[0].grad._version
        with co.enable():
            norm = clip_grad_norm_(iter(ours), max_norm=limit)
        torch.testing.assert_close(norm, clip_grad_norm_(theirs, limit))
        torch.testing.assert_close(grads_of(ours), grads_of(theirs))
        assert ours[0]._version == versions[0] and ours[0].grad._version > versions[1]
    assert launches[1:] == [True] * 4


@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_our_own_function_follows_torch_past_an_overflow(value, launches):
    ours, theirs = make_params(), make_params()
    kept = co.clip_grad_norm_(ours, 1e6)
    for params in (ours, theirs):
        params[1].grad[0] = value
    found = [co.clip_grad_norm_(ours, 1.0), grads_of(ours)]
    expected = [clip_grad_norm_(theirs, 1.0), grads_of(theirs)]
    torch.testing.assert_close(found, expected, equal_nan=True)
    assert kept.isfinite() and len(launches) == 2


def test_python_takes_the_gradients_as_the_native_loop_does(launches, monkeypatch):
    first, second = make_params(), make_params()
    co.clip_grad_norm_(make_params(), 1.0)
    co.clip_grad_norm_(first, 1.0)
    monkeypatch.setattr(GradientTables, "take_natively", lambda *_: None)
    co.clip_grad_norm_(second, 1.0)
    torch.testing.assert_close(grads_of(first), grads_of(second), rtol=0, atol=0)
    assert launches[1:] == [True, False]


def share_a_gradient(params):
    params[-1].grad = params[0].grad.view(-1)[:4]


def transpose_a_gradient(params):
    params[0].grad = params[0].grad.t().contiguous().t()


def give_the_frozen_one_a_gradient(params):
    params[-2].grad = torch.ones(4)


@pytest.mark.parametrize(
    ("edit", "options"),
    [
        (share_a_gradient, {}),
        (transpose_a_gradient, {}),
        (give_the_frozen_one_a_gradient, {}),
        (lambda params: params.append(params[0]), {}),
        (lambda params: [setattr(param, "grad", None) for param in params], {}),
        (list.clear, {}),
        (copy.copy, {"norm_type": "inf"}),
        (copy.copy, {"error_if_nonfinite": True}),
    ],
)
def test_what_the_kernels_cannot_take_is_left_to_torch(edit, options, launches):
    co.clip_grad_norm_(make_params(), 1.0)
    ours, theirs = make_params(), make_params()
    edit(ours), edit(theirs)
    found = [co.clip_grad_norm_(ours, 1.0, **options), grads_of(ours)]
    expected = [clip_grad_norm_(theirs, 1.0, **options), grads_of(theirs)]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert len(launches) == 1


def test_whoever_watches_operations_sees_torchs(launches):
    params, expected = make_params(), clip_grad_norm_(make_params(), 1e6)
    with co.enable():
        with FlopCounterMode(display=False):
            assert clip_grad_norm_(params, 1e6) == expected
        compiled = torch.compile(
            lambda: clip_grad_norm_(params, 1e6), backend="eager", fullgraph=True
        )
        assert compiled() == expected
    assert not launches


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaled_update_gives_torchs_results(fused, device, launches):
    def script():
        params, found = make_params(device=device), []
        optimizer = torch.optim.AdamW(params, fused=fused or None)
        scaler = torch.amp.GradScaler(device.type)
        for factor in (1.0, torch.inf, 2.0):
            optimizer.zero_grad(set_to_none=factor == 1)
            scaler.scale(
                sum(p.square().sum() for p in params[1:5]) + factor * params[1][0]
            ).backward()
            if not fused:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            found.append(copy.deepcopy([params, grads_of(params), scaler.get_scale()]))
        return found

    with co.enable():
        found = script()
    assert len(launches) == 2 + (6 if fused else 3)
    torch.testing.assert_close(found, script())


def test_fp16_gradients_are_still_refused_by_the_scaler():
    params, scaler = make_params(dtypes=[torch.float16]), torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    with co.enable(), pytest.raises(ValueError, match="unscale FP16"):
        scaler.unscale_(torch.optim.LBFGS(params))
