import pytest
import torch

import compiled_optim as co
from compiled_optim.devices import KINDS
from tests.support import (
    SHAPES,
    assert_identical,
    assert_near,
    both_modes,
    make_grads,
    make_params,
    snapshot,
)
from tests.table import MAIN, over

narrow = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
pytestmark = pytest.mark.xdist_group("precision")


def ones_after_200_steps(make, dtype, device):
    p = torch.nn.Parameter(torch.ones(4096, dtype=dtype, device=device))
    opt = make([p], lr=1e-3)
    p.grad = torch.ones_like(p)
    for _ in range(200):
        opt.step()
    return p.detach().float()


@both_modes
def test_small_updates_are_lost_natively_and_kept_by_the_other_precisions(compile, device):
    def ours(precision):
        def make(params, lr):
            return co.AdamW(params, lr, precision=precision, compile=compile)

        return ones_after_200_steps(make, torch.bfloat16, device)

    exact = ones_after_200_steps(torch.optim.AdamW, torch.float32, device)
    assert exact[0] < 0.8
    assert (ones_after_200_steps(torch.optim.AdamW, torch.bfloat16, device) == 1).all()
    assert (ours("native") == 1).all()
    assert_identical(ours("master"), exact.bfloat16().float())
    assert abs(ours("stochastic").mean() - exact[0]) < 0.003


@over(MAIN)
@narrow
def test_master_weights_follow_the_float32_run(config, dtype, device, monkeypatch):
    monkeypatch.setattr(KINDS[device.type], "large", 1024)
    params = make_params([*SHAPES, (37, 33)], dtype, device)
    wide = [torch.nn.Parameter(p.detach().float()) for p in params]
    ours, exact = config.build(params, precision="master"), config.build(wide)
    for step in range(4):
        grads = make_grads(params, step)
        config.step(ours, params, grads)
        config.step(exact, wide, grads)
    for p, q in zip(params, wide, strict=True):
        assert_near(ours.state[p]["master_weight"], q, 1e-6, "master weight")
        assert_identical(p.detach(), ours.state[p]["master_weight"].to(dtype))


@over(MAIN)
@narrow
@pytest.mark.parametrize("precision", ["native", "stochastic"])
def test_one_step_is_the_float32_step_rounded(config, dtype, precision, device):
    params = make_params(SHAPES, dtype, device)
    wide = [torch.nn.Parameter(p.detach().float()) for p in params]
    ours, exact = config.build(params, precision=precision), config.build(wide)
    grads = make_grads(params, 0)
    config.step(ours, params, grads)
    config.step(exact, wide, grads)
    error = torch.finfo(dtype).eps * (1 if precision == "stochastic" else 0.5)
    for p, q in zip(params, wide, strict=True):
        torch.testing.assert_close(p.float(), q, rtol=error, atol=1e-6)
        state = [value for value in ours.state.get(p, {}).values() if value.shape == p.shape]
        # Where a dimension is 1, state for each row has the weight's shape too.
        assert p.ndim == 0 or 1 in p.shape or all(value.dtype == dtype for value in state)


def rounded(dtype, device, value, share, compile=False, seed=0, steps=1):
    """Two tensors of `value`, moved by `share` of the gap to the next number, `steps` times."""
    start = torch.tensor(value, dtype=dtype)
    gap = float(torch.nextafter(start, start * 2).double() - start.double())
    params = [torch.nn.Parameter(start.to(device).repeat(size)) for size in (50_000, 50_000)]
    sign = 1 if gap > 0 else -1
    opt = co.SGD(params, abs(gap) * share, precision="stochastic", seed=seed, compile=compile)
    for p in params:
        p.grad = torch.full_like(p, -sign)
    for _ in range(steps):
        opt.step()
    return [(p.detach().double() - start.item()) / gap for p in params]


@narrow
@pytest.mark.parametrize("value", [1.0, -3.0, 1e-6])
@pytest.mark.parametrize("share", [0, 0.02, 0.5, 0.9])
def test_rounding_goes_to_a_neighbour_without_bias(dtype, value, share, device):
    moves = torch.cat(rounded(dtype, device, value, share))
    assert set(moves.unique().tolist()) <= {0, 1}
    assert abs(moves.mean() - share) <= 4 * (share * (1 - share) / len(moves)) ** 0.5


@narrow
def test_the_noise_is_independent_across_elements_tensors_steps_and_seeds(dtype, device):
    first, second = rounded(dtype, device, 1.0, 0.5)
    later = rounded(dtype, device, 1.0, 0.5, steps=2)[0] - first
    reseeded = rounded(dtype, device, 1.0, 0.5, seed=1)[0]
    streams = torch.stack([first, first.roll(1), first.roll(256), second, later, reseeded])
    assert (torch.corrcoef(streams).triu(1).abs() < 0.02).all()


@narrow
def test_the_noise_depends_on_neither_compilation_nor_layout(dtype, device, monkeypatch):
    eager = rounded(dtype, device, 1.0, 0.5)
    monkeypatch.setattr(KINDS[device.type], "large", 1024)
    assert_identical(rounded(dtype, device, 1.0, 0.5, compile=True), eager)


def test_master_weights_follow_an_edit_of_the_parameter(device):
    (p,) = make_params([(8,)], torch.bfloat16, device)
    opt = co.SGD([p], lr=1e-4, precision="master", compile=False)
    p.grad = torch.ones_like(p)
    opt.step()
    p.data.fill_(2)
    opt.step()
    assert_near(opt.state[p]["master_weight"], torch.full((8,), 2 - 1e-4), 1e-7, "master weight")


@pytest.mark.parametrize("precision", ["stochastic", "master"])
def test_precision_changes_nothing_for_float32(precision):
    results = []
    for extras in ({}, {"precision": precision}):
        (p,) = make_params([(8,)], torch.float32)
        opt = co.AdamW([p], compile=False, **extras)
        p.grad = torch.ones_like(p)
        opt.step()
        results.append(snapshot(opt))
    assert_identical(*results)
