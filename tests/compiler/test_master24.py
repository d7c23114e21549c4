"""A 16-bit weight and one byte of correction."""

import pytest
import torch

import compiled_optim as co
from compiled_optim.compiler.precision import corrected, with_correction
from tests.checkpoints.files import through_file
from tests.support import (
    assert_identical,
    assert_ran_compiled,
    both_modes,
    clone_params,
    make_params,
    run_beside_float32,
    run_steps,
    snapshot,
)
from tests.table import BY_NAME, MAIN, over, worker_group

ADAMW = BY_NAME["adamw"]
narrow = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])


def exact(opt, p):
    entry = opt.state[p]
    if "master_weight" in entry:
        return entry["master_weight"]
    return corrected(p.detach().float(), entry["weight_correction"], p.dtype)


def gap(p):
    return p.detach().float().abs().clamp(min=1e-3) * torch.finfo(p.dtype).eps


@narrow
def test_every_weight_with_any_correction_rounds_to_itself(dtype):
    weights = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).float()
    weights = weights[(weights == 0) | (weights.abs() > 1e-30)]
    for byte in (-128, -127, -65, -1, 0, 1, 64, 127):
        correction = torch.full_like(weights, byte, dtype=torch.int8)
        for noise in (0.0, 1 - 2**-16):
            found, kept = with_correction(corrected(weights, correction, dtype), dtype, noise)
            assert found.equal(weights) and (kept == byte)[weights.isfinite()].all()


@over(config for config in MAIN if config.optimizer != "Rprop")
def test_it_follows_float32_within_the_weights_own_rounding(config):
    dtype = (torch.bfloat16, torch.float16)[MAIN.index(config) % 2]
    params = make_params([(9, 8), (20, 17), (7,)], dtype)
    _, wide = run_beside_float32(config, params, 6, precision="master24")
    for p, q in zip(params, wide, strict=True):
        assert ((p - q).abs() <= 0.5 * gap(p) + 0.05 * gap(p).max()).all()


@worker_group(ADAMW)
@both_modes
def test_steps_far_below_the_correction_add_up(device, compile):
    p = torch.ones(3000, dtype=torch.bfloat16, device=device, requires_grad=True)
    p.data[:2] = torch.tensor([-torch.inf, torch.nan])
    opt = co.AdamW([p], lr=2e-6, weight_decay=0, precision="master24", compile=compile)
    p.grad = torch.ones_like(p)
    for _ in range(200):
        opt.step()
    if compile:
        assert_ran_compiled(opt)
    assert p[0] == -torch.inf and p[1].isnan() and (p[2:] == 1).all()
    moved = 1 - exact(opt, p)[2:].cpu()
    assert moved.mean() == pytest.approx(4e-4, rel=0.02) and moved.std() < 1e-4


@narrow
def test_an_edit_of_the_weight_holds(dtype):
    (p,) = params = make_params([(40, 30)], dtype)
    opt = ADAMW.build(params, precision="master24")
    run_steps(ADAMW, opt, params, range(3))
    edited = torch.tensor([0, 1, -2, 0.3, -0.0], dtype=dtype).repeat(40, 6)
    p.data.copy_(edited)
    opt.param_groups[0]["lr"] = 0
    opt.step()
    assert_identical(p.detach(), edited)


@over(["adamw", "sgd-plain", "lion", "schedule-free"])
def test_it_resumes_exactly(config):
    params = make_params(dtype=torch.bfloat16)
    opt = config.build(params, precision="master24")
    run_steps(config, opt, params, range(3))
    copies = clone_params(params)
    resumed = config.build(copies)
    resumed.load_state_dict(through_file(opt.state_dict()))
    for each, tensors in ((opt, params), (resumed, copies)):
        run_steps(config, each, tensors, range(3, 5))
    assert_identical(snapshot(resumed), snapshot(opt))


@narrow
@pytest.mark.parametrize("has_stepped", [False, True])
@pytest.mark.parametrize("names", [("master", "master24"), ("master24", "master")], ids="-".join)
def test_loading_converts_to_and_from_master(dtype, names, has_stepped):
    params = make_params([(300, 300), ()], dtype)
    source = ADAMW.build(params, precision=names[0])
    run_steps(ADAMW, source, params, [1, 3])
    copies = make_params([(300, 300), ()], dtype)
    target = ADAMW.build(copies, precision=names[1])
    run_steps(ADAMW, target, copies, [5] * has_stepped)
    for p, q in zip(params, copies, strict=True):
        q.data.copy_(p)
    target.load_state_dict(through_file(source.state_dict()))
    for p, q in zip(params, copies, strict=True):
        assert len({"master_weight", "weight_correction"} & target.state[q].keys()) == 1
        assert ("master_weight" in target.state[q]) == (names[1] == "master")
        assert ((exact(target, q) - exact(source, p)).abs() <= gap(p) / 256).all()


def test_the_default_drops_a_saved_correction():
    (p,) = params = make_params([(5, 3)], torch.bfloat16)
    source = ADAMW.build(params, precision="master24")
    run_steps(ADAMW, source, params, [1])
    target = ADAMW.build(params, precision="native")
    target.load_state_dict(source.state_dict())
    assert "weight_correction" not in target.state[p]


def test_schedule_frees_modes_keep_the_correction():
    config = BY_NAME["schedule-free"]
    (p,) = params = make_params([(40, 30)], torch.bfloat16)
    opt = config.build(params, precision="master24")
    run_steps(config, opt, params, range(4))
    y = exact(opt, p)
    opt.eval()
    assert (exact(opt, p) - y).abs().max() > 1e-3
    opt.train()
    assert (exact(opt, p) - y).abs().max() <= gap(p).max() / 128


def test_adamw_with_8_bit_state_takes_five_bytes_a_weight():
    (p,) = params = make_params([(64, 768)], torch.bfloat16)
    opt = ADAMW.build(params, precision="master24", state_bits=8)
    run_steps(ADAMW, opt, params, [1])
    assert sum(t.nbytes for t in (p, *opt.state[p].values())) <= 5.1 * p.numel()
