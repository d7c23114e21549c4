"""convert() and explain()."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR

import compiled_optim as co
from tests.engine.models import large_shape, mixed_params, refused
from tests.support import assert_matches, make_grads, make_params, params_of, run_steps
from tests.table import BY_NAME, IN_TORCH, over


@over([config for config in IN_TORCH if config.main], exhaustive=IN_TORCH)
@pytest.mark.parametrize("at", [0, 3])
@pytest.mark.filterwarnings("error:.*optimizer.step")
def test_converting_keeps_groups_state_hooks_and_scheduler(config, device, at):
    runs, calls = [], []
    for converts in (True, False):
        params = mixed_params(device)
        opt = config.build_torch(config.groups(params))
        opt.register_step_post_hook(lambda optimizer, *_: calls.append(optimizer))
        scheduler = OneCycleLR(opt, [0.05, 0.02], total_steps=9, cycle_momentum=config.has_momentum)
        for step in range(5):
            if converts and step == at:
                opt = co.convert(opt, compile=False)
            config.step(opt, params, make_grads(params, step, missing=[step]))
            scheduler.step()
        assert calls.count(opt) == 5
        runs.append(opt)
    assert type(runs[0]) is getattr(co, config.optimizer)
    assert_matches(*runs)


@over(["adamw"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o))])
def test_a_converted_fused_optimizer_takes_extras_and_can_be_copied(config, device, duplicate):
    opt = config.build_torch(make_params(device=device), fused=True)
    reference = config.build(make_params(device=device))
    for each in (opt, reference):
        run_steps(config, each, params_of(each), range(2))
    opt = duplicate(co.convert(opt, compile=False, max_grad_norm=0.1))
    reference.max_grad_norm = 0.1
    for each in (opt, reference):
        each.add_param_group({"params": make_params([(3,)], device=device)})
        run_steps(config, each, params_of(each), range(2, 4))
    assert_matches(opt, reference)
    assert opt.grad_norm > 0.1


class OtherDefaults(torch.optim.AdamW):
    def __init__(self, params):
        super().__init__(params, lr=0.25)


class OwnStep(torch.optim.AdamW):
    def step(self, closure=None):
        return super().step(closure)


def patched(params):
    opt = torch.optim.SGD(params)
    opt.step = lambda: None
    return opt


def test_a_subclass_that_only_sets_defaults_converts():
    opt = co.convert(OtherDefaults(make_params()), compile=False)
    assert type(opt) is co.AdamW and opt.defaults["lr"] == 0.25


@pytest.mark.parametrize("build", [torch.optim.LBFGS, OwnStep, patched, co.AdamW])
def test_other_classes_are_refused_with_the_supported_ones(build):
    opt = build(make_params())
    with pytest.raises(TypeError, match=rf"{type(opt).__name__}.*SGD.*Adam,.*AdamW.*Adagrad"):
        co.convert(opt)


@over(["adamw"])
def test_a_refused_conversion_leaves_the_optimizer_alone(config):
    params = make_params()
    opt = config.build_torch(params)
    run_steps(config, opt, params, [1])
    options = opt.state_dict()["param_groups"]
    with refused(opt, ValueError, "precision"):
        co.convert(opt, precision="double")
    opt.state[params[0]]["exp_avg"] = torch.zeros(2)
    with refused(opt, ValueError, "exp_avg"):
        co.convert(opt)
    assert type(opt) is torch.optim.AdamW and opt.state_dict()["param_groups"] == options


def two_groups(**second):
    first, *others = make_params()
    return [{"params": [first]}, {"params": others, **second}]


def test_a_keyword_of_the_class_goes_to_every_group():
    options = dict(lr=0.3, betas=(0.5, 0.6), weight_decay=0.0, maximize=True)
    ours = co.convert(torch.optim.AdamW(two_groups(eps=0.1)), compile=False, **options)
    theirs = torch.optim.AdamW(two_groups(eps=0.1), **options)
    for opt in (ours, theirs):
        run_steps(BY_NAME["adamw"], opt, params_of(opt), range(3))
    assert_matches(ours, theirs)


def scheduled(params):
    return torch.optim.lr_scheduler.OneCycleLR(torch.optim.AdamW(params), 0.1, 10).optimizer


@pytest.mark.parametrize(
    ("build", "keywords", "message"),
    [
        (torch.optim.AdamW, dict(weight_decay=0.1), "groups have different values"),
        (scheduled, dict(lr=0.5), "scheduler would overwrite"),
        (scheduled, dict(betas=(0.5, 0.5)), "scheduler would overwrite"),
        (torch.optim.Adagrad, dict(initial_accumulator_value=1), "started from the old value"),
        (torch.optim.AdamW, dict(momentum=0.5), "momentum"),
    ],
)
def test_a_keyword_that_could_not_hold_is_refused(build, keywords, message):
    opt = build(two_groups(weight_decay=0.5))
    options = opt.state_dict()["param_groups"]
    with refused(opt, (TypeError, ValueError), message):
        co.convert(opt, compile=False, **keywords)
    assert not isinstance(opt, co.RuleOptimizer) and opt.state_dict()["param_groups"] == options


FUSED = {
    "torch": lambda params, **options: torch.optim.SGD(params, **options),
    "converted": lambda *a, **options: co.convert(torch.optim.SGD(*a, **options), compile=False),
    "built": lambda params, **options: co.SGD(params, compile=False, **options),
    "wrapped": lambda params, **options: co.AGC(
        params, co.SGD(params, compile=False, **options), 9
    ),
}


@pytest.mark.parametrize("build", FUSED.values(), ids=FUSED)
def test_fused_takes_the_scale_of_a_grad_scaler(build):
    p = torch.ones(8, dtype=torch.float16, requires_grad=True)
    opt, scaler = build([p], lr=0.25, fused=True), torch.amp.GradScaler("cpu", init_scale=16.0)
    for factor, expected in ((1, 0.75), (torch.inf, 0.75), (1, 0.5)):
        opt.zero_grad()
        scaler.scale(p.float().sum() * factor).backward()
        scaler.step(opt)
        scaler.update()
        assert p.tolist() == [expected] * 8
    p.grad = torch.ones_like(p)
    opt.step()
    assert p.tolist() == [0.25] * 8


def test_without_a_scaler_fused_runs_the_plain_step():
    opt = co.convert(torch.optim.AdamW(params := make_params(), fused=True), compile=False)
    run_steps(BY_NAME["adamw"], opt, params, [1])
    assert not opt._engine_and_inputs()[1].transforms


@over(["adamw", "sgdlars"])
def test_explain_gives_each_tensor_its_way_and_reason(config, device):
    small, large, aliased, frozen = make_params(
        [(3,), large_shape(device), (4,), (5,)], device=device
    )
    named = {
        "small": small,
        "large": large,
        "aliased": aliased,
        "gaps": nn.Parameter(torch.ones(6, device=device)[::2]),
        "frozen": frozen.requires_grad_(False),
    }
    alias = aliased.detach()
    title, *lines = config.build(named.items(), flatten=True).explain().splitlines()
    ways = {name.split("'")[1]: way for way, name in zip(lines[::2], lines[1::2], strict=True)}
    assert "eagerly: compile is off" in title
    assert ways["small"].startswith(f"{config.optimizer} with 64-bit state, ")
    ways = {name: way.split("-bit state, ")[-1] for name, way in ways.items()}
    assert ways["small"].startswith("flat")
    assert ways["large"].startswith("in place: it is large")
    assert ways["aliased"].startswith("in place: another tensor")
    assert ways["gaps"].startswith("copied in and out: its strides")
    assert ways["frozen"].startswith("not updated")
    assert alias.data_ptr() == aliased.data_ptr()
