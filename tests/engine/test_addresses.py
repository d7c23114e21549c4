"""Tensors are updated where they lie, and nothing beside them is touched."""

import ctypes
import mmap
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

import compiled_optim as co
from compiled_optim.engine import planner
from compiled_optim.engine.storage.slot import Slot
from tests.engine.models import mixed_params
from tests.support import (
    Pair,
    assert_identical,
    assert_matches,
    assert_ran_compiled,
    both_modes,
    make_grads,
    make_params,
    run_steps,
    set_grads,
)
from tests.table import TILINGS, over, parity_dtype

SHAPES = [(1,), (), (0,), (15,), (17,), (1025,), (2079,), (0, 3), (5, 3), (17, 16), (35, 33)]


def between_guards(values, shift):
    """Copies of `values` in one buffer of NaN, and a mask of the elements that are not theirs."""
    buffer = values[0].new_full((sum(v.numel() + 37 for v in values) + shift,), torch.nan)
    is_guard = torch.ones_like(buffer, dtype=torch.bool)
    views = []
    start = shift
    for value in values:
        views.append(buffer[start : start + value.numel()].view(value.shape).copy_(value))
        is_guard[start : start + value.numel()] = False
        start += value.numel() + 37
    return views, lambda: bool(buffer[is_guard].isnan().all())


def step_on(pair, grads):
    """As `Pair.step`, but on these very gradients and not on copies."""
    if pair.config.in_backward:
        return pair.step(grads)
    for p, grad in zip(pair.params, grads, strict=True):
        p.grad = grad
    pair.ours.step()
    pair.config.step(pair.oracle, pair.oracle_params, grads)
    pair.check()


@over(TILINGS)
@both_modes
@pytest.mark.parametrize("shift", [0, 3])
def test_tails_misaligned_views_and_empty_tensors_between_guards(config, device, compile, shift):
    values = [p.detach() for p in make_params(SHAPES, parity_dtype(config), device)]
    weights, *checks = between_guards(values, shift)
    pair = Pair(config, [nn.Parameter(weight) for weight in weights], compile)
    for step in range(3):
        grads, is_intact = between_guards(make_grads(pair.params, step), shift + step)
        step_on(pair, grads)
        checks.append(is_intact)
        for key in ("exp_avg", "exp_avg_sq", "momentum_buffer") if step == 0 else ():
            entries = [entry for entry in pair.ours.state.values() if key in entry]
            if entries:
                state, is_intact = between_guards([entry[key] for entry in entries], shift)
                checks.append(is_intact)
                for entry, view in zip(entries, state, strict=True):
                    entry[key] = view
    assert all(check() for check in checks)
    assert_identical(weights, [p.detach() for p in pair.params])


def against_a_wall(value, at_end):
    """A copy that borders on a page which can be neither read nor written."""
    pages = mmap.mmap(-1, (value.nbytes // mmap.PAGESIZE + 3) * mmap.PAGESIZE)
    first = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    last = len(pages) - mmap.PAGESIZE
    for wall in (first, first + last):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(wall), mmap.PAGESIZE, 0) == 0
    offset = last - value.nbytes if at_end else mmap.PAGESIZE
    flat = torch.frombuffer(pages, dtype=value.dtype, count=value.numel(), offset=offset)
    return flat.view(value.shape).copy_(value)


@pytest.mark.slow
@over(TILINGS)
@pytest.mark.parametrize("at_end", [False, True])
def test_no_byte_outside_is_even_read(config, at_end):
    values = [p.detach() for p in make_params(SHAPES, parity_dtype(config)) if p.numel()]
    pair = Pair(config, [nn.Parameter(against_a_wall(v, at_end)) for v in values], compile=True)
    for step in range(2):
        step_on(pair, [against_a_wall(g, at_end) for g in make_grads(pair.params, step)])
    assert_ran_compiled(pair.ours)


@pytest.mark.slow
@over(["adamw", "lamb", "sparse-lamb"])
def test_launches_do_not_depend_on_the_number_of_tensors(config, device):
    counts = []
    for copies in (1, 40):
        params = make_params([(2079,), (40, 33), (7,)] * copies, parity_dtype(config), device)
        pair = Pair(config, params, compile=True)
        pair.run([1])
        counts.append(pair.ours._engine_and_inputs()[0].launches)
    assert counts[0] == counts[1] > 0


@over(["adamw"])
@both_modes
def test_an_idle_tensor_is_not_touched_at_all(config, compile):
    idle = against_a_wall(torch.ones(mmap.PAGESIZE // 4), at_end=False)
    params = [nn.Parameter(idle), *make_params([(1024,)], torch.float32)]
    opt = config.build(params, compile)
    run_steps(config, opt, params, [1])
    before = idle.clone()
    page = (ctypes.c_void_p(idle.data_ptr()), mmap.PAGESIZE)
    ctypes.CDLL(None).mprotect(*page, 0)
    try:
        for _ in range(3):
            config.step(opt, params, [None, torch.ones(1024)])
    finally:
        ctypes.CDLL(None).mprotect(*page, mmap.PROT_READ | mmap.PROT_WRITE)
    assert_identical(idle, before)
    assert [opt.state[p]["step"] for p in params] == [1, 4]


@over(["adamw"])
@both_modes
def test_new_memory_before_every_step_rebuilds_nothing(config, device, compile, monkeypatch):
    monkeypatch.setattr(planner, "Plan", mock.Mock(wraps=planner.Plan))
    pair = Pair(config, mixed_params(device, torch.float32), compile)
    for step in range(5):
        for p in (*pair.params, *pair.oracle_params):
            p.data = p.data.clamp(-2, 2)
        pair.run([2 * step + 1])
    assert planner.Plan.call_count == 1


@over(TILINGS)
@both_modes
def test_flatten_off_leaves_every_weight_where_it_is(config, device, compile, monkeypatch):
    monkeypatch.setattr(Slot, "staged", mock.Mock(side_effect=AssertionError("a copy")))
    params = mixed_params(device, parity_dtype(config))
    addresses = [p.data_ptr() for p in params]
    opt = config.build(params, compile, flatten=False)
    run_steps(config, opt, params, range(3))
    others = mixed_params(device, parity_dtype(config))
    reference = config.build(others)
    run_steps(config, reference, others, range(3))
    assert_matches(opt, reference)
    assert [p.data_ptr() for p in params] == addresses
    assert "flatten is off" in opt.explain()


@both_modes
def test_shared_weights_and_state_stay_shared_and_are_not_copied(compile, monkeypatch):
    monkeypatch.setattr(Slot, "staged", mock.Mock(side_effect=AssertionError("a copy")))
    runs = []
    for build in (lambda params: co.AdamW(params, compile=compile), torch.optim.AdamW):
        params = [p.share_memory_() for p in mixed_params("cpu", torch.float32)]
        opt = build(params)
        for step in range(4):
            set_grads(params, make_grads(params, step))
            opt.step()
            if step == 0:
                shared = [t.share_memory_() for p in params for t in opt.state[p].values()]
            if step == 1:
                opt.add_param_group({"params": make_params([(3,)], torch.float32)})
        assert all(t.is_shared() for t in (*params, *shared))
        assert [t for p in params for t in map(id, opt.state[p].values())] == [*map(id, shared)]
        runs.append(opt)
    assert_matches(*runs)


@both_modes
@pytest.mark.parametrize("view", [torch.conj, torch._neg_view], ids=["conj", "neg"])
def test_lazily_conjugated_and_negated_tensors_are_updated(device, compile, view):
    runs = []
    # On CUDA, torch's default step refuses such tensors.
    for build in (partial(co.SGD, compile=compile), partial(torch.optim.SGD, foreach=False)):
        values = [torch.complex(p, p.flip(0)) for p in make_params([(5, 3)], torch.float32, device)]
        (p,) = params = [nn.Parameter(view(value.detach())) for value in values]
        opt = build(params)
        opt.param_groups[0]["lr"] = 0.1
        for _ in range(2):
            p.grad = view(values[0].detach() * 0 + (1 + 2j))
            opt.step()
        runs.append(p.detach().cpu().resolve_conj().resolve_neg())
    torch.testing.assert_close(*runs)


def mean_of_rows(x):
    return x.weight + x.mean(x.grad, "row")


@pytest.mark.slow
def test_a_very_long_row_is_summed_accurately(device):
    p = nn.Parameter(torch.zeros(2, 2**24, device=device))
    p.grad = torch.full_like(p, 0.1)
    opt = co.RuleOptimizer([p], mean_of_rows, {}, compile=True)
    opt.step()
    assert_ran_compiled(opt)
    assert p[1, -1].item() == pytest.approx(0.1, rel=1e-6)


@over(["adamw"])
@both_modes
@pytest.mark.parametrize("freed", ["weight", "gradient"])
def test_freed_memory_is_refused_and_never_followed(config, device, compile, freed):
    params = make_params([(5, 3), (7,)], torch.float32, device)
    opt = config.build(params, compile, flatten=False)
    run_steps(config, opt, params, [1, 3])
    before = params[0].detach().clone()
    (params[1] if freed == "weight" else params[1].grad).untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"parameter 1 of group 0 .* has been freed"):
        opt.step()
    assert_identical(params[0].detach(), before)
