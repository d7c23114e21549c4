"""A rule that a user writes runs and compiles, and its mistakes are named."""

import contextlib
import copy
import math
import pickle

import pytest
import torch
from torch._dynamo import config as dynamo_config
from torch._inductor import config as inductor_config

import compiled_optim as co
from tests.engine.models import mixed_params, refused
from tests.support import (
    assert_identical,
    assert_near,
    assert_ran_compiled,
    make_grads,
    make_params,
    set_grads,
    snapshot,
    take_step,
)

DEFAULTS = {"lr": 0.1, "beta": 0.75}


def normalised_momentum(x):
    m = x.hyper("beta") * x.state("m") + x.grad
    x.store(m=m)
    return x.weight - x.hyper("lr") / x.count() * m / x.norm(m)


def check_normalised_momentum(device, compile):
    params = mixed_params(device, torch.float32)
    opt = co.RuleOptimizer(params, normalised_momentum, DEFAULTS, compile=compile)
    expected = [p.detach().double() for p in params]
    momenta = [0] * len(params)
    for t in (1, 2, 3):
        set_grads(params, make_grads(params, t))
        with contextlib.ExitStack() as stack:
            if t == 1:  # none of these may find its way into a kernel
                for around in (
                    torch.inference_mode(),
                    torch.autocast(device.type),
                    torch.device("meta"),
                ):
                    stack.enter_context(around)
            opt.step()
        for index, p in enumerate(params):
            m = momenta[index] = 0.75 * momenta[index] + p.grad.double()
            expected[index] -= 0.1 / t * m / m.norm()
            assert_near(p, expected[index], 1e-6, f"parameter {index}")
            assert_near(opt.state[p]["m"], m, 1e-6, f"state of parameter {index}")
    assert opt.compiled == compile
    if compile:
        assert_ran_compiled(opt)


def global_settings():
    return {
        **dynamo_config.get_config_copy(),
        **inductor_config.get_config_copy(),
        "threads": torch.get_num_threads(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "matmul": torch.get_float32_matmul_precision(),
        "grad": torch.is_grad_enabled(),
        "random": torch.get_rng_state().tolist(),
    }


def test_a_rule_runs_eagerly(device):
    check_normalised_momentum(device, compile=False)


@pytest.mark.slow
def test_a_rule_compiles_and_changes_no_global_setting(device):
    settings = global_settings()
    check_normalised_momentum(device, compile=True)
    assert global_settings() == settings


def test_a_rule_gets_checkpoints_and_copies(device):
    params = mixed_params(device)
    opt = co.RuleOptimizer(params, normalised_momentum, DEFAULTS, compile=False)
    take_step(opt, params, 0)
    resumed = co.RuleOptimizer(copy.deepcopy(params), normalised_momentum, DEFAULTS, compile=False)
    resumed.load_state_dict(opt.state_dict())
    others = [resumed, copy.deepcopy(opt), pickle.loads(pickle.dumps(opt))]
    for each in (opt, *others):
        take_step(each, each.param_groups[0]["params"], 1)
        assert_identical(snapshot(each), snapshot(opt))


@pytest.mark.parametrize("unit", ["tensor", "slice", "row", "column"])
def test_means_over_each_unit_ignore_padding(device, unit):
    def rule(x):
        return x.weight - x.mean(1 / x.weight.abs().sqrt() + x.grad, per=unit)

    params = mixed_params(device)
    before = [p.detach().clone() for p in params]
    take_step(co.RuleOptimizer(params, rule, {}, compile=False), params, 0)
    for p, old in zip(params, before, strict=True):
        dims = {"tensor": None, "slice": list(range(1, p.ndim)), "row": -1, "column": 0}
        terms = old.abs().rsqrt() + p.grad
        mean = terms.mean(dims[unit], keepdim=True) if p.ndim > 1 else terms.mean()
        torch.testing.assert_close(p.detach(), old - mean)


def test_options_and_ranks_choose_branches(device):
    def rule(x):
        return x.weight + (x.ndim if x.option("ranked", False) else -1)

    params = [torch.zeros((2,) * rank, device=device, requires_grad=True) for rank in (0, 2, 7, 2)]
    groups = [{"params": params[:3], "ranked": True}, {"params": params[3:]}]
    take_step(co.RuleOptimizer(groups, rule, {}, compile=False), params, 0)
    assert [p.cpu().unique().item() for p in params] == [0, 2, 7, -1]


NOT_ELEMENTWISE = {
    "mean": lambda g: g.mean(),
    "norm": lambda g: g.norm(dim=-1, keepdim=True),
    "cumsum": lambda g: g.cumsum(0),
    "softmax": lambda g: g.softmax(-1),
    "flip": lambda g: g.flip(0),
    "getitem": lambda g: g[0],
    "item": lambda g: g.item(),
    "randn_like": torch.randn_like,
    "matmul": lambda g: g @ g,
    "t": lambda g: g.t(),
    "triu": torch.triu,
    "msort": torch.msort,
    "max": lambda g: g.max(),
}
MISTAKES = {
    **{
        f"`{name}` is not an elementwise": lambda x, f=f: x.weight - f(x.grad)
        for name, f in NOT_ELEMENTWISE.items()
    },
    "in place with `sub_`": lambda x: x.weight.sub_(x.grad),
    "torch.where": lambda x: x.weight if x.norm(x.grad) > 1 else x.grad,
    "tensor from outside": lambda x: x.weight - torch.ones(1),
    "return the new weight": lambda x: None,
    "needs gamma": lambda x: x.weight * x.hyper("gamma"),
    "without declaring": lambda x: x.store(m=x.grad),
    "kept per tensor": lambda x: (x.state("m", "tensor"), x.store(m=x.grad), x.weight)[-1],
    "a unit is": lambda x: x.weight - x.sum(x.grad, per="layer"),
    "use x.dtype": lambda x: x.weight * torch.finfo(x.grad.dtype).eps,
    "math.sqrt": lambda x: x.weight / math.sqrt(x.count()),
    "never stored": lambda x: x.weight - x.state("m"),
    "two states named 'm'": lambda x: x.state("m") + x.state("m", initial=1),
    "two states named 'step'": lambda x: x.weight * x.count() * x.state("step"),
    "`amax` is not": lambda x: x.weight / x.norm(x.grad).amax(-1, keepdim=True),
    "`amin` is not": lambda x: x.weight / x.norm(x.grad).amin(0, keepdim=True),
    "differs by tensor": lambda x: (x.state("n", "group"), x.store(n=x.norm(x.grad))),
    "one number a tensor": lambda x: x.weight * x.sum_over_tensors(x.grad),
    "needs matrices": lambda x: x.map_matrices(torch.tril, x.grad),
    "every element": lambda x: x.weight - x.sum(x.hyper("lr")),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_in_a_rule_are_named(message):
    params = make_params()
    opt = co.RuleOptimizer(params, MISTAKES[message], DEFAULTS, compile=False)
    with refused(opt, (TypeError, ValueError), message) as caught:
        take_step(opt, params, 0)
    if message != "return the new weight":
        assert f'File "{__file__}", line' in str(caught.value)


def test_an_error_shows_the_line_of_the_mistake():
    def rule(x):
        m = x.state("m")
        x.store(m=m + x.grad)
        m = x.state("m") * 2  # as if this were another
        x.store(m=m - x.grad)
        return x.weight

    params = make_params()
    with pytest.raises(ValueError, match=r'(?s)x.store\(m=m - x.grad\).*m = x.state\("m"\)$'):
        take_step(co.RuleOptimizer(params, rule, {}, compile=False), params, 0)
