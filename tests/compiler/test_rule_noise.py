"""The random numbers of a rule, and of its matrix functions."""

import pytest
import torch

import compiled_optim as co
from tests.checkpoints.files import through_file
from tests.compiler.noisy_rules import RULES, SHAPE
from tests.support import assert_identical, assert_ran_compiled, both_modes, make_params

every_rule = pytest.mark.parametrize("name", RULES)


def build(name, device="cpu", compile=False, **extras):
    params = make_params([SHAPE] * 2, torch.float32, device)
    for p in params:
        p.grad = torch.zeros_like(p)
    return params, co.RuleOptimizer(params, RULES[name], {}, compile=compile, **extras)


def draws(params, step, count):
    """As `[steps, tensors, *SHAPE]`."""
    found = []
    for _ in range(count):
        step()
        found.append(torch.stack(params).detach())
    return torch.stack(found)


@every_rule
def test_draws_have_their_distribution_and_are_independent(name):
    params, opt = build(name)
    found = draws(params, opt.step, 4)[1:].double()
    ordered = (found if "uniform" in name else torch.special.ndtr(found)).flatten().sort().values
    # Kolmogorov's bound for a chance of one in a thousand.
    assert (ordered - torch.linspace(0, 1, len(ordered))).abs().max() < 1.95 / len(ordered) ** 0.5
    # Between steps, tensors and the matrices of a stack, and between neighbours.
    rows = found.flatten(0, 2).flatten(1)
    correlations = torch.cat([rows, rows.roll(1, 1)]).corrcoef().triu(1)
    assert correlations.abs().max() < 5 / rows.shape[1] ** 0.5


@every_rule
def test_noise_follows_the_seed_alone_and_resumes(name):
    params, opt = build(name)
    before = torch.manual_seed(1).get_state()
    opt.step()
    saved = through_file(opt.state_dict())
    expected = draws(params, opt.step, 2)
    assert torch.equal(torch.get_rng_state(), before)

    torch.manual_seed(2)
    params, opt = build(name)
    opt.load_state_dict(saved)
    assert_identical(draws(params, opt.step, 2), expected)
    params, opt = build(name, seed=1)
    assert not torch.allclose(draws(params, opt.step, 3)[1:], expected)


@both_modes
@pytest.mark.parametrize("name", ["normal", "normal in a function", "between steps"])
def test_noise_advances_in_a_graph_as_in_eager_steps(name, compile, device, counts):
    params, opt = build(name, device, compile)
    found = draws(params, co.graphed(lambda: opt.step(), warmup=2, rehearse=True), 6)
    assert counts["replays"] > 1
    if compile:
        assert_ran_compiled(opt)
    params, opt = build(name)
    torch.testing.assert_close(found.cpu(), draws(params, opt.step, 6), rtol=1e-4, atol=1e-5)


def test_a_tensors_noise_does_not_depend_on_who_else_has_a_gradient():
    params, opt = build("normal in a function")
    expected = draws(params, opt.step, 1)
    params, opt = build("normal in a function")
    params[0].grad = None
    assert_identical(draws(params, opt.step, 1)[:, 1], expected[:, 1])


MISTAKES = {
    "per 'element' or 'tensor'": lambda x: x.normal("row"),
    "draws from its operand": lambda x: x.map_matrices(lambda g: g + x.normal(), x.grad),
    "sizes of one member": lambda x: x.batched(lambda g, n: n.normal(g.shape), x.grad, x.noise()),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named(message):
    params, _ = build("normal")
    with pytest.raises((TypeError, ValueError), match=message):
        co.RuleOptimizer(params, MISTAKES[message], {}, compile=False).step()
