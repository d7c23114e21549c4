"""State in 16 and 8 bits."""

import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import compiled_optim as co
from compiled_optim.compiler import codes
from tests.checkpoints.files import through_file, to_bytes, widened
from tests.engine.models import refused
from tests.graphs.replay import Recording, StaticRun
from tests.support import (
    assert_identical,
    assert_ran_compiled,
    both_modes,
    clone_params,
    make_grads,
    make_params,
    run_steps,
    snapshot,
    sparse_grad,
)
from tests.table import BY_NAME, MAIN, STATE_KINDS, over, worker_group

ADAMW = BY_NAME["adamw"]
# In 8 bits: blocks in slices and in rows, and three that get 16 bits or keep their own.
SHAPES = [(70, 80), (2, 40, 70), (30, 20, 3, 3), (5000,), (2000, 3), (9, 7)]
narrow = pytest.mark.parametrize("bits", [16, 8])
with_adamw = worker_group(ADAMW)


def start(config=ADAMW, shapes=SHAPES, dtype=torch.float32, device="cpu", **extras):
    params = make_params(shapes, dtype, device)
    return config.build(config.groups(params), **extras), params


def travelled(config, steps=range(6), **options):
    opt, params = start(config, **options)
    before = [p.detach().double().clone() for p in params]
    run_steps(config, opt, params, steps)
    return opt, torch.cat(
        [(p.detach() - old).flatten() for p, old in zip(params, before, strict=True)]
    )


def state_bytes(opt):
    return sum(value.nbytes for entry in opt.state.values() for value in entry.values())


@pytest.mark.slow
@over(STATE_KINDS, exhaustive=MAIN)
@narrow
def test_a_narrow_run_stays_near_the_wide_one_and_resumes_exactly(config, device, bits):
    wide, expected = travelled(config, device=device)
    opt, found = travelled(config, device=device, state_bits=bits)
    # Lion and Rprop turn on signs, a few of which flip.
    assert (found - expected).norm() <= (0.02 if bits == 16 else 0.12) * expected.norm()
    if config.optimizer not in ("ASGD", "RescaleAdam", "OverlapSGD"):
        assert state_bytes(opt) < state_bytes(wide)

    first, params = start(config, device=device, state_bits=bits)
    run_steps(config, first, params, range(3))
    copies = clone_params(params)
    resumed = config.build(config.groups(copies), state_bits=bits)
    resumed.load_state_dict(through_file(first.state_dict()))
    run_steps(config, resumed, copies, range(3, 6))
    assert_identical(snapshot(resumed), snapshot(opt))


@pytest.mark.slow
@with_adamw
@narrow
def test_compiled_steps_round_as_eager_ones(device, bits):
    shapes = [(70, 80), (300, 128), (90, 8), (80,)]
    _, expected = travelled(ADAMW, shapes=shapes, device=device, state_bits=bits)
    opt, found = travelled(ADAMW, shapes=shapes, device=device, state_bits=bits, compile=True)
    assert_ran_compiled(opt)
    assert ((found - expected).abs() < 1e-5).float().mean() > 0.99


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("precision", ["native", "stochastic", "master"])
@pytest.mark.parametrize("bits", [32, 16, 8])
def test_any_weight_dtype_and_precision(dtype, precision, bits):
    _, expected = travelled(ADAMW)
    opt, found = travelled(ADAMW, dtype=dtype, precision=precision, state_bits=bits)
    assert (found - expected).norm() < 0.35 * expected.norm()
    entry = opt.state[opt.param_groups[0]["params"][0]]
    kinds = {32: torch.float32, 16: torch.bfloat16, 8: torch.int8}
    assert entry["exp_avg_codes" if bits == 8 else "exp_avg"].dtype == kinds[bits]
    if precision == "master" and dtype.itemsize == 2:
        assert entry["master_weight"].dtype == torch.float32


def test_what_is_narrowed_and_what_is_not():
    config = BY_NAME["schedule-free"]
    opt, params = start(config, state_bits=8)
    run_steps(config, opt, params, [1])
    entries = [opt.state[p] for p in params]
    scales = [tuple(entry["exp_avg_sq_scale_pow8"].shape) for entry in entries[:3]]
    assert scales == [(70, 2), (2, 40, 2), (30, 1, 1, 3)]
    others = [entry["exp_avg_sq"].dtype for entry in entries[3:]]
    assert others == [torch.bfloat16, torch.bfloat16, torch.float32]
    assert {entry["z"].dtype for entry in entries} == {torch.float32}


def test_each_group_has_its_own_width_and_a_wrong_one_is_named():
    params = make_params([(70, 80)] * 3, torch.float32)
    groups = [{"params": [p], "state_bits": n} for p, n in zip(params, (8, 16, None), strict=True)]
    opt = ADAMW.build(groups)
    run_steps(ADAMW, opt, params, [1])
    sizes = [sum(t.nbytes for t in opt.state[p].values()) / p.numel() for p in params]
    assert sizes == pytest.approx([2.05, 4, 8], abs=0.01)
    with pytest.raises(ValueError, match="state_bits must be one of None, 32, 16, 8, not 4"):
        co.AdamW(params, state_bits=4)


@pytest.mark.slow
@narrow
def test_a_slow_average_still_decays(bits):
    (p,) = params = make_params([(64, 64)], torch.float32)
    opt = co.AdamW(params, compile=False, state_bits=bits)
    p.grad = torch.ones_like(p)
    p.grad[:, 0] = 3
    opt.step()
    p.grad[:, 1:], p.grad[:, 0] = 0, 0.1  # the largest of each block stays about as it is
    for _ in range(700):
        opt.step()
    assert widened(opt)[0]["exp_avg_sq"][:, 1:].mean() == pytest.approx(1e-3 * 0.999**700, rel=0.03)


@with_adamw
@both_modes
def test_a_tiny_second_moment_is_not_zero_and_nothing_infinite_spreads(device, compile):
    def run(poison):
        (p,) = params = make_params([(70, 80)], torch.float32, device)
        opt = ADAMW.build(params, compile, state_bits=8)
        for step in range(3):
            p.grad = torch.ones_like(p)
            p.grad[0, 1], p.grad[0, 2] = 1e-7, 0
            if poison and step == 0:
                p.grad[1:5, 5] = torch.tensor([torch.inf, -torch.inf, torch.nan, 1e30])
            opt.step()
        return p.detach(), widened(opt)[0]

    clean, state = run(poison=False)
    assert state["exp_avg"][0, 1] > 0 and state["exp_avg_sq"][0, 1] > 0
    assert state["exp_avg"][0, 2] == state["exp_avg_sq"][0, 2] == 0
    poisoned, state = run(poison=True)
    assert (~poisoned.isfinite()).nonzero().tolist() == [[1, 5], [2, 5], [3, 5]]
    assert (~state["exp_avg_sq"].isfinite()).sum() == 4
    assert_identical(poisoned[:4, 6:], clean[:4, 6:])


@given(st.integers(0, 99), st.integers(-20, 37), st.sampled_from(codes.POWERS))
def test_codes_are_near_their_values_and_keep_the_sign(seed, decade, power):
    generator = torch.Generator().manual_seed(seed)
    coding = codes.Coding("slice_block", power)
    values = torch.randn(64, generator=generator).pow(5).mul(1e-3) * 10.0**decade

    def stored(values, noise):
        scale = codes.scale_for(codes.magnitude(values).max())
        code = codes.encode(values, codes.inverse(scale), noise, coding).to(torch.int8)
        return codes.decode(code, codes.factor(scale, power), power)

    for noise in (0.0, 0.5, 1 - 2**-16):
        found = stored(values, noise)
        assert found.sign().equal(values.sign())
        assert ((found - values).abs() <= 1.2 * coding.resolution * values.abs().max()).all()
    # Once its scale has settled, a block that stands still gathers no further error.
    settled = stored(stored(values, 0.5), 0.5)
    assert_identical(stored(settled, 0.1), stored(settled, 0.9))


@pytest.mark.slow
def test_one_large_input_does_not_stop_the_others_from_learning():
    def error(bits, steps=800):
        generator = torch.Generator().manual_seed(0)
        truth = torch.randn(16, 128, generator=generator) * 0.3
        scale = torch.ones(128)
        truth[:, 0] = 0
        scale[0] = 1e5
        p = torch.zeros(16, 128, requires_grad=True)
        opt = co.AdamW([p], lr=0.01, weight_decay=0, state_bits=bits, compile=False)
        for _ in range(steps):
            p.grad = (p.detach() - truth + torch.randn(16, 128, generator=generator)) * scale
            opt.step()
        return (p - truth)[:, 1:].norm() / truth.norm()

    assert error(8) < 1.5 * error(32) < 0.4


def test_a_weight_without_gradient_comes_to_rest_beside_busy_ones():
    (p,) = params = make_params([(8, 64)], torch.float32)
    opt = co.AdamW(params, betas=(0.5, 0.5), eps=1e-30, weight_decay=0, state_bits=8, compile=False)
    p.grad = torch.ones_like(p)
    for _ in range(100):
        before = p.detach().clone()
        opt.step()
        p.grad[:, 1:] = 0
    assert_identical(p.detach()[:, 1:], before[:, 1:])


def test_each_kind_of_state_of_any_rule_gets_its_codes():
    def rule(x):
        g = x.grad
        m = x.state("m")
        terms = dict(a=0.1 * g * g, b=(g - m) ** 2, c=g.square(), d=g.abs(), e=g * m.sign())
        x.store(m=m.lerp(g, 0.1), **{name: 0.9 * x.state(name) + t for name, t in terms.items()})
        return x.weight

    (p,) = params = make_params([(8, 64)], torch.float32)
    p.grad = torch.ones_like(p)
    opt = co.RuleOptimizer(params, rule, {}, state_bits=8, compile=False)
    opt.step()
    powers = {key[0]: int(key[-1]) for key in opt.state[p] if "scale" in key}
    assert powers == dict(a=8, b=8, c=8, d=4, e=4, m=4)


def test_an_adapters_thin_matrices_are_narrowed():
    shapes = [(8, 576), (576, 8), (8, 576), (192, 8)]
    opt, params = start(shapes=shapes, state_bits=8)
    run_steps(ADAMW, opt, params, [1])
    assert state_bytes(opt) < 2.15 * sum(p.numel() for p in params)


def test_a_channels_last_weight_is_read_where_it_lies_and_can_change_its_order():
    def run(order):
        (p,) = params = make_params([(6, 40, 3, 3)], torch.float32)
        p.data = p.data.to(memory_format=order)
        opt = ADAMW.build(params, state_bits=8)
        # Blocks that were taken in the wrong order would get each other's scales.
        p.grad = make_grads(params, 1)[0] * torch.logspace(-3, 0, 40).view(-1, 1, 1)
        opt.step()
        assert (widened(opt)[0]["exp_avg"] - 0.1 * p.grad).norm() < 0.003 * p.grad.norm()
        return p, opt

    p, opt = run(torch.channels_last)
    assert opt.state[p]["exp_avg_scale_pow4"].shape == (6, 6, 1, 1)
    assert opt.state[p]["exp_avg_codes"].stride() == p.stride()
    p.data = p.data.contiguous()
    opt.step()
    assert opt.state[p]["exp_avg_scale_pow4"].shape == (6, 1, 1, 6)
    assert (widened(opt)[0]["exp_avg"] - 0.19 * p.grad).norm() < 0.01 * p.grad.norm()


@narrow
@pytest.mark.parametrize("has_stepped", [False, True])
def test_torchs_checkpoint_loads_narrow_and_there_is_a_way_back(device, bits, has_stepped):
    params = make_params(SHAPES, torch.float32, device)
    theirs = ADAMW.build_torch(params)
    run_steps(ADAMW, theirs, params, [1, 3])
    saved = through_file(theirs.state_dict())
    copies = clone_params(params)
    opt = ADAMW.build(copies, state_bits=bits)
    run_steps(ADAMW, opt, copies, [1] * has_stepped)
    opt.load_state_dict(saved)
    assert_identical(saved["state"], theirs.state_dict()["state"])
    assert state_bytes(opt) < (0.51 if bits == 16 else 0.38) * state_bytes(theirs)
    assert len(to_bytes(opt.state_dict())) < 0.6 * len(to_bytes(saved))

    opt.param_groups[0]["state_bits"] = 32
    opt.prepare()
    back = ADAMW.build_torch(clone_params(params))
    back.load_state_dict(through_file(opt.state_dict()))
    for p, entry in zip(params, back.state.values(), strict=True):
        for key in ("exp_avg", "exp_avg_sq"):
            expected = theirs.state[p][key]
            assert (entry[key] - expected).norm() < 0.03 * expected.norm()


def test_a_damaged_narrow_checkpoint_is_refused():
    opt, params = start(state_bits=8)
    run_steps(ADAMW, opt, params, [1])
    saved = through_file(opt.state_dict())
    del saved["state"][0]["exp_avg_scale_pow4"]
    for target in (opt, start()[0]):
        with refused(target, ValueError, "no 'exp_avg"):
            target.load_state_dict(saved)


@narrow
def test_convert_copy_and_pickle(bits):
    params = make_params(SHAPES, torch.float32)
    opt = ADAMW.build_torch(params)
    run_steps(ADAMW, opt, params, [1])
    wide = state_bytes(opt)
    co.convert(opt, compile=False, state_bits=bits)
    run_steps(ADAMW, opt, params, [3])
    assert state_bytes(opt) < 0.51 * wide
    for each in (others := [copy.deepcopy(opt), pickle.loads(pickle.dumps(opt)), opt]):
        run_steps(ADAMW, each, each.param_groups[0]["params"], [5])
        assert_identical(snapshot(each), snapshot(others[0]))


def test_state_given_in_bf16_is_kept_or_answered_with_the_keyword():
    def step(**extras):
        (p,) = params = make_params([(70, 80)], torch.float32)
        opt = ADAMW.build(params, **extras)
        opt.state[p] = {key: torch.zeros_like(p).bfloat16() for key in ("exp_avg", "exp_avg_sq")}
        held = opt.state[p]["exp_avg"]
        run_steps(ADAMW, opt, params, [1])
        return opt.state[p]["exp_avg"] is held and bool(held.any())

    assert step(state_bits=16)
    with pytest.warns(UserWarning, match="pass state_bits=16"):
        assert not step()


def test_whole_state_that_a_user_puts_in_is_encoded():
    opt, (p,) = start(shapes=[(70, 80)], state_bits=8)
    run_steps(ADAMW, opt, [p], [1])
    opt.state[p]["exp_avg"] = torch.full_like(p, 2.0)
    p.grad.zero_()
    opt.step()
    assert widened(opt)[0]["exp_avg"].mean() == pytest.approx(1.8, rel=1e-3)


class LargestFloat32(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        known = {
            t.untyped_storage().data_ptr()
            for t in tree_leaves((args, kwargs))
            if torch.is_tensor(t)
        }
        result = func(*args, **kwargs or {})
        for t in filter(torch.is_tensor, tree_leaves(result)):
            if t.dtype == torch.float32 and t.untyped_storage().data_ptr() not in {*known, 0}:
                self.size = max(self.size, t.numel())
        return result


@pytest.mark.slow
@over(["adamw", "adagrad"])
@narrow
def test_no_full_precision_copy_is_ever_made(config, bits):
    wide, params = start(config, [(2048, 512)])
    run_steps(config, wide, params, [1])
    with LargestFloat32() as largest:
        opt = config.build(params, state_bits=bits)
        for _ in range(2):
            opt.load_state_dict(wide.state_dict())
            assert state_bytes(opt) < 0.51 * state_bytes(wide)
            opt.step()
    assert 0 < largest.size <= params[0].numel() // 4


@narrow
def test_a_replay_rounds_anew_and_a_skipped_step_writes_nothing(bits):
    replayed, ordinary = (
        StaticRun(ADAMW, *start(state_bits=bits, skip_nonfinite=True)) for _ in range(2)
    )
    for run in (replayed, ordinary):
        run.step()
    with Recording() as recording:
        replayed.step()
    recording.replay()
    ordinary.step()
    ordinary.step()
    assert_identical(snapshot(replayed.opt), snapshot(ordinary.opt))
    replayed.grads[0][3, 3] = torch.nan
    recording.replay()
    assert_identical(snapshot(replayed.opt), snapshot(ordinary.opt))


@narrow
def test_the_rows_of_a_large_sparse_table(bits):
    config = BY_NAME["sparse-adam"]
    moved = []
    for extras in ({}, {"state_bits": bits}):
        opt, (p,) = start(config, [(9000, 32)], **extras)
        before = p.detach().clone()
        grad = sparse_grad(p, 0, coalesce=True)
        rows = grad.indices()[:, :50]
        for seed in range(3):
            values = make_grads([p], seed)[0][:50]
            p.grad = torch.sparse_coo_tensor(rows, values, p.shape, check_invariants=True)
            opt.step()
        moved.append(p.detach() - before)
    assert moved[1].any(1).equal(moved[0].any(1))
    assert (moved[1] - moved[0]).norm() < 0.05 * moved[0].norm()
