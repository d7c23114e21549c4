"""Chains of transforms equal the optimizers that they spell out."""

import pytest
import torch

import compiled_optim as co
from compiled_optim import transforms as t
from tests.checkpoints.files import through_file
from tests.support import (
    assert_identical,
    assert_ran_compiled,
    clone_params,
    make_grads,
    make_params,
    snapshot,
    take_step,
)

NUMBERS = dict(lr=0.1, betas=(0.8, 0.9), eps=1e-6, weight_decay=0.1, momentum=0.7, alpha=0.9)
LIMITS = dict(max_rms=0.2, max_norm=2.0)
LR = t.scale_by_learning_rate


def taking(cls, *names, **others):
    return lambda params: cls(params, **{name: NUMBERS[name] for name in names}, **others)


CHAINS = {
    "adamw": (
        co.chain(t.scale_by_adam, t.add_decayed_weights, LR),
        taking(torch.optim.AdamW, "lr", "betas", "eps", "weight_decay"),
    ),
    "nested sgd": (
        co.chain(co.chain(t.add_decayed_weights, t.trace), LR),
        taking(torch.optim.SGD, "lr", "momentum", "weight_decay"),
    ),
    "rmsprop": (
        co.chain(t.scale_by_rms, t.trace, LR),
        taking(torch.optim.RMSprop, "lr", "alpha", "eps", "momentum"),
    ),
}


def compare(name, device, compile):
    rule, reference = CHAINS[name]
    params = make_params(device=device)
    ours = co.RuleOptimizer(params, rule, NUMBERS, compile=compile)
    copies = clone_params(params)
    theirs = reference(copies)
    for seed in range(4):
        take_step(ours, params, seed)
        take_step(theirs, copies, seed)
    torch.testing.assert_close(params, copies, rtol=0, atol=1e-12)
    return ours


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_equals_torchs_optimizer(name, device):
    compare(name, device, compile=False)


@pytest.mark.slow
def test_a_chain_compiles(device):
    assert_ran_compiled(compare("adamw", device, compile=True))


def orthogonal(g):
    for_muon = torch.nn.Parameter(torch.zeros_like(g))
    for_muon.grad = g
    co.Muon([for_muon], lr=1.0, momentum=0, compile=False).step()
    return -for_muon.detach() / max(1, len(g) / g.shape[1]) ** 0.5


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (t.sign, lambda p, g, total: g.sign()),
        (t.scale_by_trust_ratio, lambda p, g, total: g * p.norm() / g.norm()),
        (t.clip_by_rms, lambda p, g, total: g * min(1, 0.2 / g.square().mean().sqrt())),
        (t.clip_by_global_norm, lambda p, g, total: g * 2 / total),
        (t.orthogonalize, lambda p, g, total: orthogonal(g) if g.ndim > 1 else g),
    ],
)
def test_stateless_transforms(transform, expected):
    params = make_params([(9, 4), (7,), (5, 8)])
    before = [p.detach().clone() for p in params]
    grads = make_grads(params, 0)
    total = torch.cat([g.flatten() for g in grads]).norm()
    take_step(co.RuleOptimizer(params, co.chain(transform), LIMITS, compile=False), params, 0)
    for p, old, g in zip(params, before, grads, strict=True):
        torch.testing.assert_close(old - p.detach(), expected(old, g, total), rtol=0, atol=1e-5)


def test_each_link_has_its_own_state_and_resumes():
    rule = co.chain(t.trace, t.trace, LR, last=t.trace)
    (p,) = params = make_params([(3,)])
    opt = co.RuleOptimizer(params, rule, NUMBERS, compile=False)
    take_step(opt, params, 0)
    take_step(opt, params, 0)
    factors = {"trace": 1.7, "trace#2": 2.4, "last": 0.31}
    expected = {f"{name}/momentum_buffer": factor * p.grad for name, factor in factors.items()}
    torch.testing.assert_close(opt.state[p], expected)
    copies = clone_params(params)
    resumed = co.RuleOptimizer(copies, rule, NUMBERS, compile=False)
    resumed.load_state_dict(through_file(opt.state_dict()))
    take_step(opt, params, 1)
    take_step(resumed, copies, 1)
    assert_identical(snapshot(resumed), snapshot(opt))


def test_what_is_no_transform_is_named():
    with pytest.raises(TypeError, match=r"not 0\.1"):
        co.chain(t.sign, 0.1)
    params = make_params()
    rule = co.chain(forgetful=lambda x, update: None)
    with pytest.raises(TypeError, match="forgetful must return the update"):
        take_step(co.RuleOptimizer(params, rule, {}, compile=False), params, 0)
