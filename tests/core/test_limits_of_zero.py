"""Numbers for which 0 is no ordinary value."""

import pytest
import torch

import compiled_optim as co
from tests.support import (
    assert_identical,
    make_grads,
    make_params,
    set_grads,
    snapshot,
    sparse_grad,
)
from tests.table import over


@over(["adagrad", "sparse-lamb", "sparse-lamb-freeze"])
@pytest.mark.parametrize("rows", [8, 400], ids=["small", "large"])
@pytest.mark.usefixtures("large_from_1024")
def test_a_sparse_gradient_with_no_eps_spoils_no_row(config, rows):
    runs = []
    for eps in (0.0, 1e-300):
        (p,) = make_params([(rows, 4)])
        opt = config.build([p])
        runs.append(opt)
        opt.param_groups[0]["eps"] = eps
        for step in range(3):
            p.grad = sparse_grad(p[: rows // 4].detach(), step).sparse_resize_((rows, 4), 1, 1)
            opt.step()
    assert p.isfinite().all()
    assert_identical(*map(snapshot, runs))


def run(config, limits, **extras):
    """Set each of the `limits` in turn on the outermost optimizer, and step."""
    params = make_params()
    opt = config.build(params, **extras)
    for step, limit in enumerate(limits):
        if limit != "keep":
            opt.max_grad_norm = limit
        config.step(opt, params, make_grads(params, step))
    return snapshot(opt)


@over(["adamw", "sgdlars", "lars-agc-sgd"])
@pytest.mark.parametrize("zero", [0, 0.0, torch.tensor(0.0)], ids=repr)
def test_a_limit_of_zero_means_no_clipping(config, zero):
    assert_identical(run(config, ["keep"] * 2, max_grad_norm=zero), run(config, ["keep"] * 2))
    assert_identical(run(config, [0.1, zero, 0.1]), run(config, [0.1, None, 0.1]))


@over(["sgdlars", "agc-sgd", "lars-agc-sgd"])
@pytest.mark.parametrize("first", [None, 0, 100.0])
def test_a_limit_set_on_a_wrapper_takes_effect(config, first):
    params = make_params()
    opt = config.build(params)
    for step in range(2):
        set_grads(params, make_grads(params, step))
        if step:
            torch.nn.utils.clip_grad_norm_(params, 0.1)
        opt.step()
    torch.testing.assert_close(run(config, ["keep", 0.1], max_grad_norm=first), snapshot(opt))


def test_a_wrapper_around_torchs_optimizer_refuses_a_limit():
    opt = co.LARS(torch.optim.SGD(make_params()), compile=False)
    opt.max_grad_norm = 0
    with pytest.raises(TypeError, match=r"max_grad_norm .* convert"):
        opt.max_grad_norm = 1.0


def test_a_limit_of_zero_allows_stepping_in_backward():
    p = torch.zeros(2, requires_grad=True)
    opt = co.SGD([p], lr=1.0, max_grad_norm=0, compile=False)
    co.step_in_backward(opt)
    p.sum().backward()
    assert p.tolist() == [-1, -1] and opt.max_grad_norm == 0
