"""What a rule is refused for before it runs, and what it may count on of a device."""

import pytest
import torch

import compiled_optim as co
from compiled_optim.compiler.step_graph import MOST_SUMS
from compiled_optim.compiler.tracing import MOST_OPERATIONS
from compiled_optim.devices import KINDS
from compiled_optim.engine.arrangement import program_for
from tests.engine.models import refused
from tests.support import make_params
from tests.table import MAIN, over


def optimizer_of(rule, **defaults):
    p = torch.zeros(4, dtype=torch.float64, requires_grad=True)
    p.grad = torch.ones_like(p)
    return co.RuleOptimizer([p], rule, defaults, compile=False), p


@pytest.mark.parametrize("has_stepped", [False, True])
def test_a_number_that_is_none_is_not_read_as_zero(has_stepped):
    opt, _ = optimizer_of(lambda x: x.weight - x.hyper("gain") * x.grad, gain=1)
    if has_stepped:
        opt.step()
    opt.param_groups[0]["gain"] = None
    with refused(opt, ValueError, "needs gain, which the parameter group sets to None"):
        opt.step()


def test_a_backward_pass_does_not_step_at_an_lr_of_none():
    model = torch.nn.Linear(2, 2)
    opt = co.OverlapSGD(model, compile=False)
    opt.init()
    with pytest.raises(ValueError, match="there is no lr"):
        model(torch.ones(2)).sum().backward()


def repeating(operation, times):
    def rule(x):
        value = x.grad
        for _ in range(times):
            value = operation(x, value)
        return x.weight - value

    return rule


@pytest.mark.slow
def test_a_rule_just_inside_the_limit_runs():
    opt, p = optimizer_of(repeating(lambda x, value: value + 1, MOST_OPERATIONS - 10))
    opt.step()
    assert p.tolist() == [9 - MOST_OPERATIONS] * 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("operation", "limit"),
    [
        (lambda x, value: value + 1, f"{MOST_OPERATIONS:,} operations"),
        (lambda x, value: value / x.sum(value), f"{MOST_SUMS} sums"),
    ],
    ids=["operations", "sums"],
)
def test_an_endless_rule_is_refused(operation, limit):
    opt, _ = optimizer_of(repeating(operation, 10**12))
    with refused(opt, ValueError, f"at most {limit}"):
        opt.step()


@over(config for config in MAIN if not config.optimizer.endswith("Muon"))
def test_no_program_has_float64_on_a_device_without_it(config, monkeypatch):
    (p,) = params = make_params([(70, 80)], torch.bfloat16)
    extras = dict(max_grad_norm=1.0, track_norms=True, ema_decay=0.9) if config.takes_extras else {}
    engine, inputs = config.build(params, state_bits=8, **extras)._engine_and_inputs()
    monkeypatch.setattr(KINDS["cpu"], "has_float64", False)
    program = program_for(engine.algorithm, inputs, inputs.groups[0], p, nonzero=True)
    assert torch.float64 not in program.dtypes.values()
    assert not any(word in s.code for s in program.stages for word in ("float64", "double"))


def test_a_group_cannot_choose_flatten():
    with pytest.raises(ValueError, match="flatten holds for the whole optimizer"):
        co.AdamW([{"params": make_params(), "flatten": True}], compile=False)
