"""Compiled, eager and the oracle agree, in weights and state, for every configuration."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.optimizers.sizes import boundary_shapes, shrink_thresholds
from tests.support import (
    SHAPES,
    Pair,
    assert_identical,
    assert_matches,
    both_modes,
    make_grads,
    make_params,
    run_steps,
    snapshot,
)
from tests.table import MAIN, STEP_KINDS, TABLE, TILINGS, over, select, with_extras

MOST_USED = select("adamw", "lamb")


def without_most_used(configs):
    return [config for config in configs if config not in MOST_USED]


def run_pair(config, device, compile, dtype=torch.float64, shapes=SHAPES, steps=8):
    pair = Pair(config, make_params(shapes, dtype, device), compile, config.groups)
    pair.run(range(steps))
    return pair


@over(TABLE)
def test_eager_float64(config, device):
    start = make_params(device=device)
    pair = run_pair(config, device, compile=False)
    assert not any(torch.equal(p, q) for p, q in zip(pair.params, start, strict=True))


@pytest.mark.slow
@over(TABLE)
def test_compiled_float64(config, device):
    compiled, eager = run_pair(config, device, True), run_pair(config, device, False)
    # In both directions, so that state which the oracle lacks is compared too.
    assert_matches(compiled.ours, eager.ours)
    assert_matches(eager.ours, compiled.ours)


@over(TABLE)
def test_eager_float32(config, device):
    run_pair(config, device, False, torch.float32)


@over(MOST_USED)
def test_compiled_float32_of_the_most_used(config, device):
    """These build kernels, but are not marked slow, so that a quick run tries the compiler too."""
    run_pair(config, device, True, torch.float32)


@pytest.mark.slow
@over(without_most_used(STEP_KINDS), exhaustive=without_most_used(MAIN))
def test_compiled_float32(config):
    run_pair(config, "cpu", True, torch.float32)


@pytest.mark.cuda
@pytest.mark.every_cuda_case
@over(without_most_used(MAIN))
def test_compiled_float32_on_cuda(config):
    run_pair(config, "cuda", True, torch.float32)


@over(STEP_KINDS, exhaustive=TABLE)
def test_eager_mixed_dtypes_in_one_group(config, device):
    params = make_params(device=device) + make_params(dtype=torch.float32, device=device, seed=1)
    # A mean or norm over the group carries float32's error into the float64 tensors.
    Pair(config, params, tolerance=2e-5).run(range(4))


@pytest.mark.slow
@both_modes
@over(MAIN, exhaustive=TABLE)
def test_both_sides_of_shrunken_thresholds(config, device, compile, monkeypatch):
    shrink_thresholds(monkeypatch, device)
    run_pair(config, device, compile, shapes=boundary_shapes(device), steps=3)


@pytest.mark.slow
@both_modes
@over(TILINGS, exhaustive=MAIN)
def test_both_sides_of_the_real_thresholds(config, device, compile):
    run_pair(config, device, compile, shapes=boundary_shapes(device), steps=2)


@over(with_extras(MAIN), exhaustive=with_extras(TABLE))
def test_eager_global_clipping_comes_before_everything_else(config, device):
    pair = Pair(config, make_params(device=device), groups=config.groups, max_grad_norm=5.0)
    for step in range(6):
        pair.run([step])
        assert float(pair.ours.grad_norm) == pytest.approx(pair.oracle.grad_norm, rel=1e-6)


@pytest.mark.slow
@both_modes
@over([*STEP_KINDS, "kron"], exhaustive=TABLE)
def test_repeats_bit_for_bit(config, device, compile, monkeypatch):
    shrink_thresholds(monkeypatch, device)
    results = []
    for _ in range(2):
        params = make_params(boundary_shapes(device), device=device)
        opt = config.build(config.groups(params), compile)
        run_steps(config, opt, params, range(3))
        assert opt.compiled == compile
        results.append(snapshot(opt))
    assert_identical(*results)


@both_modes
@over(with_extras(STEP_KINDS), exhaustive=with_extras(TABLE))
def test_leaves_gradients_as_they_were(config, device, compile, monkeypatch):
    shrink_thresholds(monkeypatch, device)
    params = make_params(boundary_shapes(device), device=device)
    opt = config.build(config.groups(params), compile)
    for step in range(2):
        grads = make_grads(params, step, missing=[step])
        config.step(opt, params, grads)
        assert_identical([p.grad for p in params], grads)
    assert opt.compiled == compile


@both_modes
@over(STEP_KINDS, exhaustive=TABLE)
def test_a_tensor_without_gradient_is_left_out(config, device, compile):
    pair = run_pair(config, device, compile, steps=2)
    before = snapshot(pair.ours)
    pair.step(make_grads(pair.params, seed=2, missing=[0]))
    assert_identical(snapshot(pair.ours)[0], before[0])
    pair.run([3])


class WeightArithmetic(TorchDispatchMode):
    """Collects the ATen calls that do pointwise or reducing arithmetic on `size` or more floats."""

    def __init__(self, size):
        super().__init__()
        self.size = size
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        arithmetic = {torch.Tag.pointwise, torch.Tag.reduction} & set(func.tags)
        operands = [x for x in args if isinstance(x, torch.Tensor) and x.is_floating_point()]
        moves_only = func is torch.ops.aten.clone.default
        if arithmetic and not moves_only and any(x.numel() >= self.size for x in operands):
            self.calls.append(func)
        return func(*args, **(kwargs or {}))


# The matrix functions of these two have elementwise work of their own.
@pytest.mark.slow
@over(config for config in TABLE if not config.foreign and config.name not in ("normuon", "kron"))
def test_compiled_step_leaves_no_arithmetic_to_aten(config, device):
    calls = {}
    for compile in (False, True):
        params = make_params([(40, 30), (1000,)], device=device)
        opt = config.build(params, compile)
        run_steps(config, opt, params, [1])
        before = snapshot(opt)
        grads = make_grads(params, seed=2)
        with WeightArithmetic(size=1000) as recorder:
            if config.in_backward:  # without the arithmetic of the loss itself
                torch.autograd.backward(params, grads)
            else:
                config.step(opt, params, grads)
        assert not torch.equal(params[0], before[0]["weight"])
        calls[compile] = recorder.calls
    aten = torch.ops.aten
    outside_kernels = {
        "Muon": [aten.linalg_vector_norm.default, aten.div_.Tensor],  # in its matrix stage
        "SparseAdam": [aten.add.Tensor] * 2,  # marks a dense gradient's elements as listed
    }
    assert len(calls[False]) > len(calls[True])
    assert calls[True] == outside_kernels.get(config.optimizer, [])
