"""16-bit weights: native and stochastic rounding, and master weights."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import compiled_optim as co
from compiled_optim.devices import KINDS
from tests.checkpoints.files import through_file
from tests.graphs.replay import Recording
from tests.support import (
    SHAPES,
    assert_identical,
    assert_matches,
    assert_near,
    both_modes,
    clone_params,
    make_grads,
    make_params,
    params_of,
    run_beside_float32,
    run_steps,
    snapshot,
)
from tests.table import MAIN, STATE_KINDS, over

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
    assert abs(ours(None).mean() - exact[0]) < 0.003


@over(STATE_KINDS, exhaustive=MAIN)
@narrow
def test_master_weights_follow_the_float32_run(config, dtype, device, monkeypatch):
    monkeypatch.setattr(KINDS[device.type], "large", 1024)
    params = make_params([*SHAPES, (37, 33)], dtype, device)
    ours, wide = run_beside_float32(config, params, 4, precision="master")
    for p, q in zip(params, wide, strict=True):
        assert_near(ours.state[p]["master_weight"], q, 1e-6, "master weight")
        assert_identical(p.detach(), ours.state[p]["master_weight"].to(dtype))


@over(STATE_KINDS, exhaustive=MAIN)
@narrow
@pytest.mark.parametrize("precision", ["native", "stochastic"])
def test_one_step_is_the_float32_step_rounded(config, dtype, precision, device):
    params = make_params(SHAPES, dtype, device)
    ours, wide = run_beside_float32(config, params, 1, precision=precision)
    error = torch.finfo(dtype).eps * (1 if precision == "stochastic" else 0.5)
    for p, q in zip(params, wide, strict=True):
        torch.testing.assert_close(p.float(), q, rtol=error, atol=1e-6)
        state = [
            v for key, v in ours.state.get(p, {}).items() if v.shape == p.shape and key != "Q_0"
        ]
        # Where a dimension is 1, state for each row has the weight's shape too.
        assert p.ndim == 0 or 1 in p.shape or all(value.itemsize == 2 for value in state)


def rounded(dtype, device, value, share, compile=False, seed=0, steps=1):
    """Two tensors of `value`, moved by `share` of the gap to the next number, `steps` times."""
    start = torch.tensor(value, dtype=dtype)
    gap = float(torch.nextafter(start, start * 2).double() - start.double())
    params = [torch.nn.Parameter(start.to(device).repeat(size)) for size in (50_000, 50_000)]
    sign = 1 if gap > 0 else -1
    opt = co.SGD(params, abs(gap) * share, seed=seed, compile=compile)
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


@pytest.mark.slow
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


def drift(config, dtype, noise):
    """The mean move of weights near 1, under steps far below their spacing and tiny gradients."""
    generator = torch.Generator().manual_seed(0)
    start = 1 + torch.rand(48, 64, generator=generator).bfloat16() / 2
    steady = (0.5 + torch.rand(48, 64, generator=generator)) * 2e-4
    # Adalite sees only what differs within a row.
    steady[:, ::2] *= -1
    (p,) = params = [torch.nn.Parameter(start.to(dtype, copy=True))]
    opt = config.build(params, **SLOW.get(config.name, {"lr": 3e-4}))
    for group in opt.param_groups:
        group.update({key: 0.0 for key in ("weight_decay", "decay") if key in group})
    for _ in range(60):
        grad = steady * (1 + noise * torch.randn(48, 64, generator=generator))
        config.step(opt, params, [grad.half().bfloat16()])
    direction = torch.ones_like(steady) if config.optimizer == "RescaleAdam" else steady.sign()
    weights = [p, *(opt.state[p][key] for key in ("ax", "z") if key in opt.state.get(p, ()))]
    return torch.stack([((w.detach().float() - start) * direction).mean() for w in weights])


# The options at which a step is about 3e-4, where that is not the lr.
SLOW = {
    **{name: {"lr": 0.2} for name in ("sgd", "agc-sgd", "sgdlars")},
    **{name: {"lr": 2.0} for name in ("overlap-sgd", "adadelta")},
    **{name: {"lr": 1e-3} for name in ("lamb", "sparse-lamb")},
    "adagrad": {"lr": 2e-3},
    "ademamix": {"lr": 2e-4},
    "adalite": {"lr": 1e-6},
    "asgd": {"lr": 2.0, "lambd": 0.0},
    "delta-adagrad": {"lr": 0.02, "initial_accumulator_value": 0.0},
    "adafactor": {"lr": 3e-4, "eps": (None, 1e-3)},
    "lars-adamw": {"lr": 3e-4},
    **{name: {"lr": 0.03} for name in ("muon", "normuon")},
    "prodigy": {"d0": 5e-5, "growth_rate": 1.0},
    "radam": {"lr": 0.005},
    "rmsprop": {"lr": 3e-5},
    "rprop": {"lr": 3e-4, "step_sizes": (1e-6, 4e-4)},
}


@pytest.mark.slow
@over(MAIN)
def test_by_default_16_bits_follow_float32_on_average(config):
    # Prodigy's rate is a maximum of sums over the rounded weights, of which there are few here.
    share = 0.2 if config.optimizer == "Prodigy" else 0.1
    for noise in (0, 0.5) if config.optimizer != "RMSprop" else (0.5,):
        expected = drift(config, torch.float32, noise)
        assert (expected.abs() > 4e-3).all() and (expected.abs() < 0.06).all()
        for dtype in (torch.bfloat16, torch.float16):
            torch.testing.assert_close(drift(config, dtype, noise), expected, rtol=share, atol=0)


@over([config for config in MAIN if config.in_torch] + ["sgd-plain"])
@narrow
def test_the_default_keeps_torchs_keys_and_bytes(config, dtype):
    def layout(build):
        params = make_params([(6, 5), (7,)], dtype)
        opt = build(params)
        config.step(opt, params, make_grads(params, 0))
        state = opt.state_dict()["state"]
        return {
            (index, key): value.nbytes if torch.is_tensor(value) and value.numel() > 6 else None
            for index in state
            for key, value in state[index].items()
        }

    assert layout(config.build) == layout(config.build_torch)


@over(["sgd", "sgd-plain", "lion", "muon", "overlap-sgd", "adamw", "schedule-free"])
def test_the_default_resumes_exactly(config):
    params = make_params([(9, 8), (20, 17)], torch.float32) + make_params(dtype=torch.float16)
    opt = config.build(params)
    run_steps(config, opt, params, range(3))
    copies = clone_params(params)
    resumed = config.build(copies)
    resumed.load_state_dict(through_file(opt.state_dict()))
    others = [resumed] if config.in_backward else [resumed, copy.deepcopy(opt)]
    run_steps(config, opt, params, range(3, 6))
    for other in others:
        run_steps(config, other, copies if other is resumed else params_of(other), range(3, 6))
        assert_identical(snapshot(other), snapshot(opt))


@pytest.mark.slow
@pytest.mark.parametrize("is_replayed", [False, True])
@pytest.mark.parametrize("order", [-1, 1])
def test_a_lone_weight_beside_float32_ones_moves_under_a_steady_gradient(is_replayed, order):
    params = [torch.ones(1, dtype=d, requires_grad=True) for d in (torch.float32, torch.bfloat16)]
    opt = co.SGD(params[::order], lr=1e-3, compile=False)
    for p in params:
        p.grad = torch.ones_like(p)
    opt.step()
    with Recording() as recording:
        opt.step()
    for _ in range(400):
        if is_replayed:
            recording.replay()
        else:
            opt.step()
    assert params[1].item() == pytest.approx(params[0].item(), abs=0.1)


@pytest.mark.parametrize("way", ["in-backward", "sparse-rows", "reloaded"])
def test_the_noise_moves_on_however_a_step_is_taken(way, large_from_1024):
    p = torch.ones(64, 32, dtype=torch.bfloat16, requires_grad=True)
    opt = co.SGD([p], lr=1e-3, compile=False)
    grad = torch.ones_like(p)
    if way == "in-backward":
        co.step_in_backward(opt)
    elif way == "sparse-rows":
        grad = (grad * (torch.arange(64) < 4)[:, None]).to_sparse(1)
    for _ in range(100):
        p.backward(grad)
        if way != "in-backward":
            opt.step()
            opt.zero_grad()
        if way == "reloaded":
            opt.load_state_dict({**opt.state_dict(), "state": {}})
    # Under noise that stood still, some would never move and the others at every step.
    assert (p[:4].float() - 0.9).abs().max() < 0.07


@over(["sgd", "sgd-plain", "adamw"])
@narrow
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torchs_distributed_checkpoint_loads_with_no_argument(config, dtype, tmp_path):
    model = torch.nn.ParameterList(make_params([(6, 5), (7,)], dtype))
    eps = {"eps": 1e-3} if config.name == "adamw" else {}
    theirs = config.build_torch(list(model), **eps)
    ours = config.build(list(model))
    config.step(ours, list(model), make_grads(model, 0))
    run_steps(config, theirs, list(model), [1, 3])
    dcp.save(get_optimizer_state_dict(model, theirs), checkpoint_id=tmp_path)
    loaded = get_optimizer_state_dict(model, ours)
    dcp.load(loaded, checkpoint_id=tmp_path)
    set_optimizer_state_dict(model, ours, loaded)
    assert ours.param_groups[0]["lr"] == theirs.param_groups[0]["lr"]
    assert_matches(ours, theirs, 2**-8)


def test_only_a_copy_of_an_fp16_weight_stays_in_fp16():
    def rule(x):
        starts = dict(copy=x.weight / 2, square=x.grad**2, ones=torch.ones_like(x.weight), zero=0)
        x.store(**{name: x.state(name, initial=start) + 0 for name, start in starts.items()})
        return x.weight

    (p,) = make_params([(8,)], torch.float16)
    p.grad = torch.full_like(p, 2**-20)
    opt = co.RuleOptimizer([p], rule, {}, compile=False)
    opt.step()
    assert [key for key, value in opt.state[p].items() if value.dtype == p.dtype] == ["copy"]
    assert (opt.state[p]["square"] == 2**-40).all()


@narrow
@pytest.mark.parametrize("precision", [None, "native", "master"])
def test_tracked_norms_are_those_of_the_stored_weight(dtype, precision):
    (p,) = make_params([(40, 30)], dtype)
    opt = co.AdamW([p], lr=3e-4, precision=precision, track_norms=True, compile=False)
    for step in range(3):
        before, (p.grad,) = p.detach().double(), make_grads([p], step)
        opt.step()
        after = p.detach().double()
        assert_near(opt.norms[0]["update"], (after - before).norm(), 1e-6, "update")
        assert_near(opt.norms[0]["weight"], after.norm(), 1e-6, "weight")
