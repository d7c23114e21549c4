"""Each word of the rule language, beside the same maths in plain torch."""

from dataclasses import dataclass

import pytest
import torch

import compiled_optim as co
from compiled_optim.devices import KINDS
from tests.checkpoints.files import through_file
from tests.engine.models import refused
from tests.support import (
    assert_identical,
    assert_ran_compiled,
    both_modes,
    clone_params,
    make_grads,
    make_params,
    set_grads,
    snapshot,
    sparse_grad,
    take_step,
)

UNITS = {
    "tensor": lambda ndim: range(ndim),
    "slice": lambda ndim: range(1, ndim),
    "row": lambda ndim: [-1],
    "column": lambda ndim: [0],
    "matrix_column": lambda ndim: [-2],
}


def over_unit(reduce, value, unit):
    if value.ndim < 2:
        return reduce(value.flatten(), 0)
    return reduce(value, tuple(UNITS[unit](value.ndim)), keepdim=True)


def check_running_maximum(device, unit, compile, shapes):
    def rule(x):
        top = torch.maximum(0.5 * x.state("top", per=unit, initial=-9), x.max(x.grad - 5, unit))
        x.store(top=top)
        return x.weight + top

    params = make_params(shapes, device=device)
    expected = [p.detach().clone() for p in params]
    tops = [torch.tensor(-9.0)] * len(params)
    opt = co.RuleOptimizer(params, rule, {}, compile=compile)
    for seed in range(3):
        set_grads(params, make_grads(params, seed, missing=[seed]))
        opt.step()
        for i, p in enumerate(params):
            if p.grad is not None:
                tops[i] = torch.maximum(0.5 * tops[i], over_unit(torch.amax, p.grad - 5, unit))
                expected[i] += tops[i]
                torch.testing.assert_close(opt.state[p]["top"].flatten(), tops[i].flatten())
    torch.testing.assert_close([p.detach() for p in params], expected)
    return opt


@pytest.mark.parametrize("unit", UNITS)
def test_state_and_maxima_for_each_unit(device, unit):
    shapes = [(5, 3), (7,), (2, 3, 2, 2), (3, 2, 4), (), (4, 1), (1, 4), (5, 3), (600, 500)]
    check_running_maximum(device, unit, False, shapes)


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["row", "column"])
def test_compiled_state_and_maxima(device, unit):
    assert_ran_compiled(check_running_maximum(device, unit, True, [(300, 37), (9,), (18, 37)]))


def test_state_with_its_own_dtype_and_state_that_starts_at_the_weight(device):
    def rule(x):
        start, flips = x.state("start", initial=x.weight), x.state("flips", dtype=torch.int32)
        x.store(flips=flips + (x.grad > 0))
        return (x.weight + start) / 2 - x.grad

    (p,) = params = make_params([(80, 70)], torch.float32, device)
    opt = co.RuleOptimizer(params, rule, {}, compile=False, state_bits=8)
    with torch.no_grad():
        start = p.mul_(2).clone()  # as a loaded model would, after the optimizer was built
    for _ in range(3):
        take_step(opt, params, 0)
    assert_identical(opt.state[p]["start"], start)
    assert_identical(opt.state[p]["flips"], 3 * (p.grad > 0).int())
    torch.testing.assert_close(p.detach(), start - 1.75 * p.grad)


def dog(x):
    moved = x.weight - x.state("start", initial=x.weight)
    distance = x.sum_over_tensors(x.sum(moved * moved)).sqrt()
    radius = torch.maximum(x.state("radius", per="optimizer", initial=0.1), distance)
    squares = x.state("squares", per="group") + x.sum_over_tensors(x.sum(x.grad**2), "group")
    x.store(radius=radius, squares=squares)
    return x.weight - radius / squares.sqrt() * x.grad


def dog_on(params, compile=False):
    groups = [{"params": params[:2]}, {"params": params[2:]}]
    return co.RuleOptimizer(groups, dog, {}, compile=compile)


@both_modes
def test_numbers_for_a_group_and_for_the_optimizer(device, compile):
    params = make_params(device=device)
    opt = dog_on(params, compile)
    starts = [p.detach().clone() for p in params]
    weights = [w.clone() for w in starts]
    radius = 0.1
    squares = [0.0, 0.0]
    for seed in range(4):
        take_step(opt, params, seed)
        moved = sum((w - s).square().sum() for w, s in zip(weights, starts, strict=True))
        radius = max(radius, float(moved.sqrt()))
        for group, places in enumerate([range(2), range(2, len(params))]):
            squares[group] += sum(float(params[i].grad.square().sum()) for i in places)
            for i in places:
                weights[i] -= radius / squares[group] ** 0.5 * params[i].grad
    torch.testing.assert_close([p.detach() for p in params], weights)
    first, second = through_file(opt.state_dict())["param_groups"]
    assert [first["radius"], first["squares"], second["squares"]] == pytest.approx(
        [radius, *squares]
    )
    if compile:
        assert_ran_compiled(opt)


def test_such_numbers_resume_outlast_a_rebuild_and_follow_an_edit():
    params = make_params()
    opt = dog_on(params)
    for seed in range(3):
        take_step(opt, params, seed)
    copies = clone_params(params)
    resumed = dog_on(copies)
    resumed.load_state_dict(through_file(opt.state_dict()))
    opt.release_buffers()
    for each, own in ((opt, params), (resumed, copies)):
        take_step(each, own, 3)
    assert_identical(snapshot(resumed), snapshot(opt))
    opt.param_groups[0]["radius"] = 50.0
    take_step(opt, params, 4)
    assert opt.param_groups[0]["radius"] == 50


def test_a_sum_over_tensors_rules_out_stepping_in_backward():
    with pytest.raises(ValueError, match="sum over tensors needs every gradient"):
        co.step_in_backward(dog_on(make_params()))


def test_each_group_has_its_rule_and_sums_only_with_its_like(device):
    def total(x):
        return x.weight * 0 + x.sum_over_tensors(x.sum(x.grad))

    def twice(x):
        return x.weight * 0 + x.sum_over_tensors(x.sum_over_tensors(x.sum(x.grad)))

    dtypes = [torch.float32, torch.float32, torch.float64, torch.float64]
    params = [torch.zeros(n + 1, dtype=d, device=device) for n, d in enumerate(dtypes)]
    groups = [{"params": params[::2]}, {"params": params[1::2], "rule": twice}]
    opt = co.RuleOptimizer(groups, total, {}, compile=False, max_grad_norm=10.0)
    set_grads(params, [torch.ones_like(p) for p in params])
    opt.step()
    assert [p[0].item() for p in params] == [4, 12, 4, 12]
    assert opt.grad_norm.item() == pytest.approx(10**0.5)
    opt.load_state_dict(through_file(opt.state_dict()))
    assert opt.param_groups[1]["rule"] is twice


def test_keywords_that_scale_take_hyper_parameters(device):
    def rule(x):
        lr = x.hyper("lr")
        g = x.grad
        p = torch.sub(x.weight.add(g, alpha=lr), g * g, alpha=2 * lr)
        return torch.addcmul(p.addcdiv(g, 1 + g * g, value=-lr), g, g, value=lr)

    (p,) = params = make_params([(5,)], device=device)
    before = p.detach().clone()
    take_step(co.RuleOptimizer(params, rule, {"lr": 0.3}, compile=False), params, 0)
    g = p.grad
    torch.testing.assert_close(p.detach(), before + 0.3 * (g - g * g - g / (1 + g * g)))


@both_modes
def test_a_changed_dataclass_gives_a_new_optimizer_a_new_program(compile):
    @dataclass
    class Shift:
        by: float

        def __call__(self, x):
            assert x.ndim == 1, "it is asked only about the ranks that the model has"
            return x.weight + self.by

    rule = Shift(1.0)
    params = [torch.zeros(3, requires_grad=True)]
    take_step(co.RuleOptimizer(params, rule, {}, compile=compile), params, 0)
    rule.by = 10.0
    take_step(co.RuleOptimizer(params, rule, {}, compile=compile), params, 0)
    assert params[0].tolist() == [11] * 3


def test_a_rule_that_reads_the_listing_takes_sparse_gradients(device):
    (p,) = params = make_params([(9, 2)], device=device)
    opt = co.RuleOptimizer(
        params, lambda x: torch.where(x.listed, 1.0, 0 * x.grad), {}, compile=False
    )
    p.grad = sparse_grad(p, 0, coalesce=True) * -0.0
    opt.step()
    assert p[:, 0].nonzero().flatten().tolist() == p.grad.coalesce().indices()[0].tolist()
    p.grad = -torch.zeros_like(p)
    opt.step()
    assert p.all()


def as_matrices(value):
    return value if value.ndim == 3 else value.flatten(1)[None]


def mix(batch):
    return batch.cumsum(1).flip(2)


@both_modes
def test_matrix_functions_get_capped_batches_of_equal_shapes(device, compile, monkeypatch):
    monkeypatch.setattr(KINDS[device.type], "matrix_batch", 60)
    seen = []

    def watched(batch):
        seen.append(tuple(batch.shape))
        return mix(batch)

    def rule(x):
        u = x.map_matrices(watched, 2 * x.grad)
        return x.weight - u / x.norm(u)

    params = make_params([*[(5, 3)] * 9, (3, 5), (2, 3, 4), (4, 3, 2, 2), (3, 5)], device=device)
    params[-2].data = params[-2].data.contiguous(memory_format=torch.channels_last)
    params[-1].data = params[-1].data.T.contiguous().T
    before = [p.detach().clone() for p in params]
    opt = co.RuleOptimizer(params, rule, {}, compile=compile)
    set_grads(params, make_grads(params, 0, missing=[5]))
    opt.step()
    for p, old in zip(params, before, strict=True):
        u = None if p.grad is None else mix(as_matrices(p.grad)).reshape(p.shape)
        torch.testing.assert_close(p.detach(), old if u is None else old - u / u.norm())
    batches = [count for count, *shape in seen if shape == [5, 3]]
    assert sum(batches) == 8 and 1 < max(batches) <= 4
    if compile:
        assert_ran_compiled(opt)


def test_two_matrix_functions_in_a_row_and_one_that_returns_a_view(device):
    def rule(x):
        return x.map_matrices(mix, x.weight + x.map_matrices(lambda batch: batch.mT, x.grad))

    params = make_params([(4, 4)] * 3, device=device)
    before = [p.detach().clone() for p in params]
    take_step(co.RuleOptimizer(params, rule, {}, compile=False), params, 0)
    for p, old in zip(params, before, strict=True):
        torch.testing.assert_close(p.detach(), mix((old + p.grad.T)[None])[0])


def test_a_matrix_function_of_the_wrong_shape_writes_nothing():
    shrink = False

    def rule(x):
        u = x.map_matrices(lambda b: b[:, :1] if shrink else b, x.grad) if x.ndim > 1 else x.grad
        return x.weight - u / x.count()

    params = make_params([(3,), (4, 3)])
    opt = co.RuleOptimizer(params, rule, {}, compile=False)
    take_step(opt, params, 0)
    shrink = True
    with refused(opt, ValueError, r"must return the shape that it gets, \(1, 4, 3\)"):
        opt.step()
