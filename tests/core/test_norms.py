"""`track_norms` beside plain norms."""

import pytest
import torch
from torch import nn

import compiled_optim as co
from tests.engine.models import mixed_params
from tests.support import (
    assert_ran_compiled,
    both_modes,
    copy_weights,
    make_grads,
    make_params,
    run_steps,
)
from tests.table import BY_NAME, MAIN, STATE_KINDS, over, worker_group

ADAMW = BY_NAME["adamw"]
with_adamw = worker_group(ADAMW)


@with_adamw
@both_modes
def test_norms_by_name(device, compile):
    params = mixed_params(device, torch.float32)
    named = {f"layer{index}": p for index, p in enumerate(params)}
    opt = co.AdamW(named.items(), lr=0.1, compile=compile, track_norms=True, max_grad_norm=0.1)
    before = copy_weights(params)
    ADAMW.step(opt, params, make_grads(params, 0, missing=[0]))
    expected = {
        name: {"grad": p.grad, "update": p.detach() - old, "weight": p.detach()}
        for (name, p), old in zip(named.items(), before, strict=True)
        if p.grad is not None
    }
    expected = {
        name: {k: v.double().norm() for k, v in own.items()} for name, own in expected.items()
    }
    torch.testing.assert_close(opt.norms, expected, rtol=1e-4, atol=0)
    if compile:
        assert_ran_compiled(opt)


@over(STATE_KINDS, exhaustive=MAIN)
def test_tracking_changes_no_weight(config):
    plain, tracked = make_params(), make_params()
    for params, extras in ((plain, {}), (tracked, {"track_norms": True})):
        opt = config.build(params, **extras)
        run_steps(config, opt, params, [1, 3])
    torch.testing.assert_close(tracked, plain, rtol=1e-12, atol=1e-12)
    found = [opt.norms[index]["weight"] for index in range(len(tracked))]
    torch.testing.assert_close(found, [p.detach().norm() for p in tracked])


def test_sums_that_are_only_kept_are_taken_from_the_old_values_in_the_pass_that_writes():
    def rule(x):
        new = x.weight - x.grad
        for name, terms in dict(before=x.weight, after=new).items():
            x.state(name, per="tensor")
            x.store(**{name: x.sum(terms)})
        return new

    p = nn.Parameter(torch.full((5,), 3.0))
    p.grad = torch.ones(5)
    opt = co.RuleOptimizer([p], rule, {}, compile=False)
    opt.step()
    assert (opt.state[p]["before"], opt.state[p]["after"]) == (15, 10)
    (cohort,) = opt._engine.plan.cohorts
    assert [stage.scope for stage in cohort.program.stages] == ["element", "tensor"]


def test_norms_that_a_log_keeps_stay_as_they_were():
    weight = torch.zeros(4, requires_grad=True)
    opt = co.SGD([weight], lr=0.5, max_grad_norm=100.0, track_norms=True, compile=False)
    log = []
    for size in (1.0, 2.0):
        weight.grad = torch.full((4,), size)
        opt.step()
        log.append([opt.grad_norm, *opt.norms[0].values()])
    assert [[norm.item() for norm in norms] for norms in log] == [[2, 2, 1, 1], [4, 4, 2, 3]]


def test_asking_without_the_keyword_names_it():
    opt = ADAMW.build(make_params())
    with pytest.raises(RuntimeError, match="track_norms=True"):
        _ = opt.norms
