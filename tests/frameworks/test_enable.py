"""`enable`, in this process. tests/tool/test_cli_run.py has the command and child processes."""

import copy
import gc
import inspect
import os
import pickle
import weakref
from functools import partial
from typing import get_args

import pytest
import torch
from torch import nn
from torch.optim import AdamW

import compiled_optim as co
from compiled_optim.optimizers.convert import EQUIVALENTS
from compiled_optim.optimizers.rule_optimizer import Precision, StateBits
from compiled_optim.switch import portable
from compiled_optim.switch.options import CHOICES
from tests.frameworks.common import transfer
from tests.support import assert_identical, assert_ran_compiled

SWITCHED = "compiled_optim: torch.optim.AdamW is switched to compiled_optim.AdamW"


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    monkeypatch.setenv("COMPILED_OPTIM_COMPILE", "0")


def make_weights(shape=(5, 4), dtype=torch.float32):
    torch.manual_seed(0)
    return [nn.Parameter(torch.randn(shape).to(dtype)) for _ in range(2)]


def weights_of(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def train(optimizer, steps=range(3), step=None):
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 0.8 ** (steps[0] + n))

    def closure(index):
        optimizer.zero_grad()
        loss = sum((p.float() * (index + 2)).sin().sum() for p in weights_of(optimizer))
        loss.backward()
        for param in weights_of(optimizer) * isinstance(optimizer, torch.optim.SparseAdam):
            param.grad = param.grad.to_sparse(1)
        return loss

    for index in steps:
        (step or optimizer.step)(partial(closure, index))
        scheduler.step()
    return [p.detach().clone() for p in weights_of(optimizer)]


def test_every_public_name_is_there():
    assert [getattr(co, name).__name__.rpartition(".")[2] for name in co.__all__] == co.__all__
    assert set(co.__all__) < set(dir(co))


@pytest.mark.parametrize("cls", EQUIVALENTS, ids=lambda cls: cls.__name__)
def test_each_class_becomes_ours_with_its_own_numbers(cls, capsys):
    def build():
        first, second = make_weights()
        return cls([{"params": [first], "lr": 0.02}, {"params": [second]}], lr=0.05)

    expected, signature = train(build()), inspect.signature(cls)
    with co.enable():
        optimizers = [build(), build()]
        assert inspect.signature(cls) == signature
    # torch's Muon iterates in bfloat16.
    tolerance = dict(rtol=0, atol=5e-3) if cls is torch.optim.Muon else {}
    for optimizer in optimizers:
        assert isinstance(optimizer, EQUIVALENTS[cls])
        torch.testing.assert_close(train(optimizer), expected, **tolerance)
    name = cls.__name__
    line = f"compiled_optim: torch.optim.{name} is switched to compiled_optim.{name}\n"
    assert capsys.readouterr().err == line


def test_it_runs_compiled_and_is_freed_like_torchs():
    with co.enable(compile=True):
        optimizer = AdamW(make_weights())
    torch.testing.assert_close(train(optimizer), train(AdamW(make_weights())))
    assert_ran_compiled(optimizer)
    weight = weakref.ref(weights_of(optimizer)[0])
    del optimizer
    gc.collect()
    assert weight() is None


def test_a_block_leaves_nothing_behind_and_options_add_up(capsys):
    def surroundings():
        classes = (torch.optim.Optimizer, *EQUIVALENTS)
        methods = [vars(c).get(name) for c in classes for name in ("__init__", "__setstate__")]
        return dict(os.environ), methods

    before = surroundings()
    with co.enable(state_bits=16):
        with co.enable(precision="master"):
            inner = AdamW(make_weights())
        outer = AdamW(make_weights())
        train(inner)
    assert (inner.defaults["state_bits"], inner.defaults["precision"]) == (16, "master")
    assert (outer.defaults["state_bits"], outer.defaults.get("precision")) == (16, None)
    assert capsys.readouterr().err == f"{SWITCHED} with state_bits=16, precision='master'\n"
    assert surroundings() == before
    assert type(AdamW(make_weights())) is AdamW


def test_options_are_checked_at_once():
    assert CHOICES["precision"] == get_args(Precision)
    assert CHOICES["state_bits"] == get_args(StateBits)
    for options in [
        {"state_bits": 4},
        {"precision": "bf16"},
        {"background": True, "compile": True},
    ]:
        with pytest.raises(ValueError, match=next(iter(options))):
            co.enable(**options)
    assert type(AdamW(make_weights())) is AdamW


def test_copies_and_pickles_are_ours_and_go_on_from_their_state():
    theirs = AdamW(make_weights())
    train(theirs)
    with co.enable():
        ours = pickle.loads(pickle.dumps(theirs))
        theirs.load_state_dict(theirs.state_dict())
    copies = [ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))]
    assert type(theirs) is AdamW
    expected = train(theirs, range(3, 5))
    for optimizer in copies:
        assert isinstance(optimizer, co.AdamW)
        torch.testing.assert_close(train(optimizer, range(3, 5)), expected)


def test_a_script_may_build_another_of_the_same_class():
    with co.enable(state_bits=16):
        first = torch.optim.SGD(make_weights(), lr=0.1, momentum=0.5)
    second = type(first)(make_weights(), **first.defaults)
    assert (type(second), second.defaults) == (type(first), first.defaults)
    assert_identical(train(second), train(first))


def test_a_script_that_uses_the_package_itself_gets_what_it_asks_for(capsys):
    builders = [
        lambda: co.convert(AdamW(make_weights()), max_grad_norm=0.1),
        lambda: co.Lamb(make_weights()),
        lambda: co.LARS(torch.optim.SGD(make_weights(), lr=0.1)),
    ]
    expected = [train(build()) for build in builders]
    with co.enable():
        torch.testing.assert_close([train(build()) for build in builders], expected)
    assert "not switched" not in capsys.readouterr().err


class Mine(AdamW):
    def __init__(self, params):
        super().__init__(params, lr=0.1)


def with_overlap(params):
    return AdamW([*params, nn.Parameter(params[0].data[1:])])


def with_a_later_group(params):
    optimizer = AdamW(params[:1])
    train(optimizer)
    optimizer.add_param_group({"params": iter(params[1:]), "differentiable": True})
    return optimizer


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (Mine, "tests.Mine is not switched: it is a subclass of torch.optim.AdamW"),
        (partial(torch.optim.LBFGS, max_iter=2), "LBFGS is not switched: there is no equivalent"),
        (with_overlap, "overlaps"),
        (with_a_later_group, "is not switched: differentiable=True"),
    ],
    ids=["subclass", "LBFGS", "refused by the first step", "refused later"],
)
def test_what_we_cannot_take_trains_as_before(build, reason, capsys):
    theirs = build(make_weights())
    expected = train(theirs, range(3, 6))
    with co.enable():
        for _ in range(2):
            optimizer, hooks = build(make_weights()), []
            optimizer.register_step_post_hook(lambda *_, hooks=hooks: hooks.append(1))
            torch.testing.assert_close(train(optimizer, range(3, 6)), expected)
            assert (type(optimizer), len(hooks)) == (type(theirs), 3)
            assert optimizer.param_groups[0].keys() == theirs.param_groups[0].keys()
    assert capsys.readouterr().err.count(reason) == 1


def test_a_differentiable_step_keeps_its_graph(capsys):
    start = torch.ones(3, requires_grad=True)
    weight = start.clone()
    weight.grad = start.square()
    weight.retain_grad()
    with co.enable():
        torch.optim.SGD([weight], lr=0.25, differentiable=True).step()
    assert torch.autograd.grad(weight.sum(), start)[0].tolist() == [0.5] * 3
    assert "SGD is not switched: differentiable=True" in capsys.readouterr().err


@pytest.mark.parametrize("eager_steps", [0, 2])
def test_a_step_that_the_script_gives_to_dynamo_stays_torchs(eager_steps, capsys):
    def script():
        torch.compiler.reset()
        graphs, rate = [], torch.tensor(0.1)
        optimizer = torch.optim.SGD(make_weights(), lr=rate, momentum=0.9)
        compiled = torch.compile(optimizer.step, backend=lambda g, _: graphs.append(g) or g)
        for index in range(4):
            for param in weights_of(optimizer):
                param.grad = param.detach().cos()
            (optimizer.step if index < eager_steps else compiled)()
            rate.mul_(0.5)
        assert graphs and type(optimizer) is torch.optim.SGD
        return weights_of(optimizer)

    with co.enable():
        found = script()
    torch.testing.assert_close(found, script())
    lines = capsys.readouterr().err.splitlines()
    assert lines[-1].endswith("SGD is not switched: the script compiles its step")
    assert len(lines) == 1 + bool(eager_steps)


def test_a_fused_optimizer_follows_a_scaler_past_an_overflow():
    def script():
        weights, scaler = make_weights(), torch.amp.GradScaler("cpu")
        optimizer = AdamW(weights, lr=0.1, eps=0.1, fused=True)
        for factor in (1.0, torch.inf, 2.0):
            optimizer.zero_grad()
            scaler.scale(sum(p.square().sum() for p in weights) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        return weights

    with co.enable():
        found = script()
    torch.testing.assert_close(found, script())


@pytest.mark.parametrize(
    ("options", "dtype", "tolerance"),
    [
        ({}, torch.float32, 1e-6),
        ({"state_bits": 16}, torch.float32, 1e-3),
        ({"state_bits": 8}, torch.float32, 1e-2),
        ({}, torch.bfloat16, 1e-1),
        ({"precision": "master", "state_bits": 8}, torch.bfloat16, 1e-1),
    ],
    ids=str,
)
def test_checkpoints_cross_both_ways(options, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(portable, "_BATCH", 1)

    def build(is_ours, source=None):
        weights = [nn.Parameter(p.detach().clone()) for p in weights_of(source)] if source else None
        weights = weights or make_weights((128, 64), dtype)
        if is_ours:
            with co.enable(**options):
                optimizer = AdamW(weights, lr=0.01)
        else:
            optimizer = AdamW(weights, lr=0.01)
        if source:
            transfer([source], [optimizer])
        else:
            train(optimizer)
        return optimizer

    for saver in (build(True), build(False)):
        loaders = [build(True, saver), build(False, saver)]
        expected = train(saver, range(3, 5))
        for loader in loaders:
            found = train(loader, range(3, 5))
            # A scale of 8-bit state comes back to its last bit but one.
            if type(loader) is type(saver) and options.get("state_bits") != 8:
                assert_identical(found, expected)
            errors = torch.stack(found).float() - torch.stack(expected).float()
            assert errors.abs().mean() < tolerance / 10
            assert [int(entry["step"]) for entry in loader.state.values()] == [5, 5]
        saved, plain = (loader.state_dict() for loader in loaders)
        assert (
            saved["param_groups"][0].keys() - {"format_version"} == plain["param_groups"][0].keys()
        )
        assert saved["state"][0].keys() - {"master_weight"} == {"step", "exp_avg", "exp_avg_sq"}
        sizes = [t.element_size() for t in loaders[0].state[weights_of(loaders[0])[0]].values()]
        assert (1 in sizes) == (options.get("state_bits") == 8)
