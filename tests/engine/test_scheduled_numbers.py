"""A scheduler's usual edits pass unchecked, and every other edit is still noticed."""

import math

import pytest
import torch

import compiled_optim as co
from compiled_optim.core.validation import Range
from compiled_optim.engine.hyperparameters import Hyperparameters
from compiled_optim.engine.scheduled import SCHEDULED
from tests.support import assert_identical, make_grads, make_params, set_grads, snapshot
from tests.table import MAIN, over


def step(opt, seed=0):
    params = opt.param_groups[0]["params"]
    set_grads(params, make_grads(params, seed))
    opt.step()


@over([config for config in MAIN if not config.wrappers and config.optimizer != "SGDLARS"])
def test_every_optimizer_takes_the_values_that_pass_unchecked(config):
    opt = config.build(config.groups(make_params()), compile=False)
    for group in opt.param_groups:
        for value in (1e-300, 0.5, 1 - 1e-12):
            for name in SCHEDULED & group.keys():
                new = (value,) * len(group[name]) if name == "betas" else value
                opt._check_group({**group, name: new}, opt.defaults)
        with pytest.raises(ValueError, match="lr must be"):
            opt._check_group({**group, "lr": -1.0}, opt.defaults)


def test_a_scheduled_step_checks_nothing_and_gives_torchs_result(monkeypatch):
    ours = co.AdamW(make_params(), compile=False)
    theirs = torch.optim.AdamW(make_params())
    step(ours)
    step(theirs)
    monkeypatch.delattr(Range, "check")
    monkeypatch.delattr(Hyperparameters, "_give_same_answers")
    for seed in range(1, 4):
        for opt in (ours, theirs):
            edits = dict(lr=0.1 / seed, betas=(0.9 / seed, 0.99), weight_decay=0.2 / seed)
            opt.param_groups[0].update(edits)
            step(opt, seed)
    torch.testing.assert_close(*(opt.param_groups[0]["params"] for opt in (ours, theirs)))


@pytest.mark.parametrize(
    "edit",
    [
        dict(lr=-0.1),
        dict(lr=math.nan),
        dict(betas=(0.9, 1.0)),
        dict(betas=(0.9, 0.9, 0.9)),
        dict(weight_decay=-0.1),
        dict(eps=-0.5),
        dict(ema_decay=1.5),
    ],
    ids=str,
)
def test_a_bad_edit_beside_a_scheduled_one_is_refused(edit):
    opt = co.AdamW(make_params(), compile=False)
    step(opt)
    before = snapshot(opt)
    opt.param_groups[0].update({"lr": 0.05} | edit)
    with pytest.raises(ValueError, match=next(iter(edit))):
        step(opt)
    assert_identical(snapshot(opt), before)


@pytest.mark.parametrize("edit", [dict(momentum=0.5), dict(maximize=True)], ids=str)
def test_an_edit_that_changes_the_program_is_followed(edit):
    results = []
    for build, options in ((co.SGD, {"compile": False}), (torch.optim.SGD, {})):
        params = make_params()
        opt = build(params, lr=0.1, momentum=0.0, **options)
        step(opt)
        opt.param_groups[0].update(edit, lr=0.05)
        step(opt, 1)
        step(opt, 2)
        results.append(params)
    torch.testing.assert_close(*results)


def test_a_scheduled_number_that_a_rule_branches_on_is_followed():
    def rule(x):
        return x.weight - x.hyper("lr") * (x.grad if x.option("lr") > 0.1 else 2 * x.grad)

    param = torch.zeros(3, requires_grad=True)
    param.grad = torch.ones(3)
    opt = co.RuleOptimizer([param], rule, {"lr": 0.5}, compile=False)
    opt.step()
    opt.param_groups[0]["lr"] = 0.0625
    opt.step()
    assert param.tolist() == [-0.625] * 3
