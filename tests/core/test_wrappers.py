"""LARS and AGC as optimizers: schedulers, closures and exceptions."""

import pytest
import torch
from torch.optim.lr_scheduler import OneCycleLR

import compiled_optim as co
from tests.engine.models import refused
from tests.support import (
    Pair,
    assert_identical,
    clone_params,
    make_grads,
    make_params,
    set_grads,
    snapshot,
)
from tests.table import TABLE, over

WRAPPED = [config for config in TABLE if config.wrappers or config.optimizer == "SGDLARS"]


@over(WRAPPED)
@pytest.mark.parametrize("target", ["outer", "inner"])
@pytest.mark.filterwarnings("error:.*optimizer.step")
def test_a_scheduler_on_either_object_survives_a_load(config, device, target):
    pair = Pair(config, make_params(device=device))
    scheduler = OneCycleLR(pair.ours if target == "outer" else pair.ours.optim, 0.1, total_steps=9)
    rates = set()
    for step in range(4):
        (group,) = pair.ours.param_groups
        pair.oracle.param_groups[0].update(
            {key: group[key] for key in ("lr", "betas", "momentum") if key in group}
        )
        rates.add(group["lr"])
        pair.step(make_grads(pair.params, step))
        scheduler.step()
        if step == 1:
            pair.ours.load_state_dict(pair.ours.state_dict())
    assert len(rates) == 4
    assert pair.ours.param_groups is pair.ours.optim.param_groups
    assert pair.ours.state is pair.ours.optim.state


def test_every_evaluation_of_lbfgs_is_clipped(device):
    params = make_params([(5,), (3,)], device=device)
    others = clone_params(params)
    calls = []
    opt = co.AGC(params, torch.optim.LBFGS(params, max_iter=4), 0.3, compile=False)
    reference = torch.optim.LBFGS(others, max_iter=4)

    def closure(tensors):
        calls.append(tensors is params)
        for p in tensors:
            p.grad = 2 * (p.detach() - 1)
            if tensors is others:
                p.grad *= (0.3 * p.detach().norm() / p.grad.norm()).clamp(max=1)
        return sum((p.detach() - 1).square().sum() for p in tensors)

    assert opt.step(lambda: closure(params)) == reference.step(lambda: closure(others))
    assert calls.count(True) == calls.count(False) > 1
    torch.testing.assert_close(params, others)


def test_lars_around_lbfgs_lowers_the_loss(device):
    (p,) = make_params([(5,)], device=device)
    opt = co.LARS(torch.optim.LBFGS([p], max_iter=3), trust_coef=10, compile=False)

    def closure():
        opt.zero_grad()
        loss = (p - 1).square().sum()
        loss.backward()
        return loss

    assert opt.step(closure) > 100 * closure()


@over(WRAPPED)
def test_an_exception_in_the_wrapped_step_leaves_weight_decay(config, device):
    def fail(*_):
        raise KeyboardInterrupt

    pair = Pair(config, make_params(device=device))
    pair.run([1])
    handle = pair.ours.optim.register_step_pre_hook(fail)
    with refused(pair.ours, KeyboardInterrupt, None):
        pair.ours.step()
    assert pair.ours.param_groups[0]["weight_decay"] == config.options["weight_decay"]
    handle.remove()
    pair.run([2])


@over([config for config in WRAPPED if not config.foreign])
def test_fused_wrappers_do_not_write_gradients(config, device):
    params = make_params(device=device)
    config.step(config.build(params), params, make_grads(params, 0))
    assert_identical([p.grad for p in params], make_grads(params, 0))


@over(["lars-adamw", "agc-sgd"])
def test_the_wrapped_optimizer_alone_is_not_wrapped(config, device):
    params, others = make_params(device=device), make_params(device=device)
    opt = config.build(params)
    plain = config.build_inner(others)
    opt.prepare()
    config.step(opt.optim, params, make_grads(params, 0))
    config.step(plain, others, make_grads(others, 0))
    assert_identical(snapshot(opt), snapshot(plain))


@over(["lars-torch-sgd", "agc-torch-adamw"])
def test_a_late_group_and_zero_grad_reach_a_foreign_optimizer(config, device):
    pair = Pair(config, make_params(device=device))
    pair.run([1])
    pair.add_group(make_params([(4, 2)], device=device), lr=0.003)
    pair.run([3])
    pair.ours.zero_grad(set_to_none=False)
    assert not any(p.grad.any() for p in pair.params)


def test_bad_arguments():
    params = make_params()
    opt = co.SGD(params, compile=False)
    with pytest.raises(TypeError, match="wraps an optimizer"):
        co.LARS(params)
    with pytest.raises(ValueError, match="no parameters"):
        co.AGC(iter([]), opt)
    with pytest.raises(ValueError, match="units"):
        co.AGC(params, opt, units="rows")
    wrapper = co.AGC(params, opt)
    wrapper.clipping = -1
    set_grads(params, make_grads(params, 0))
    with refused(wrapper, ValueError, "clipping"):
        wrapper.step()
