"""`enable`, in this process. tests/tool/cli/test_run.py has the command and child processes."""

import copy
import gc
import inspect
import io
import os
import pickle
import re
import weakref
from functools import partial
from types import MethodType
from typing import get_args

import pytest
import torch
from torch import nn
from torch.optim import AdamW

import compiled_optim as co
from compiled_optim._torch import private
from compiled_optim.core.keywords import Precision, StateBits
from compiled_optim.engine import compile_mode
from compiled_optim.integrations.equivalents import EQUIVALENTS
from compiled_optim.integrations.switch import portable, switched
from compiled_optim.integrations.switch.options import CHOICES
from compiled_optim.integrations.switch.payback import PAYBACK_STEPS
from compiled_optim.integrations.switch.switched import pinned_delegate
from tests.integrations.common import transfer
from tests.integrations.switching import steps_taken
from tests.support import assert_identical, assert_ran_compiled

SWITCHED = "compiled_optim: torch.optim.AdamW is switched to compiled_optim.AdamW"
pytestmark = pytest.mark.usefixtures("eager")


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


def as_seen(optimizer):
    """All that a script can see of it, with each tensor's dtype and shape in its place."""

    def form(value):
        if isinstance(value, dict):
            return {key: form(item) for key, item in value.items()}
        return (value.dtype, value.shape) if isinstance(value, torch.Tensor) else value

    entries = [sorted(entry) for entry in optimizer.state.values()]
    members = type(optimizer), sorted(vars(optimizer)), optimizer.defaults, repr(optimizer)
    return *members, entries, form(optimizer.state_dict())


def saved_and_loaded(optimizer):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("cls", EQUIVALENTS, ids=lambda cls: cls.__name__)
def test_each_class_stays_torchs_and_takes_our_step(cls, capsys):
    def build(weights=None):
        first, second = weights or make_weights()
        options = {"momentum": 0.5} if cls is torch.optim.SGD else {}
        return cls([{"params": [first], "lr": 0.02}, {"params": [second]}], lr=0.05, **options)

    expected, signature = train(theirs := build()), inspect.signature(cls)
    with co.enable():
        optimizer = build()
        assert inspect.signature(cls) == signature
        # torch's Muon iterates in bfloat16.
        tolerance = dict(rtol=0, atol=5e-3) if cls is torch.optim.Muon else {}
        torch.testing.assert_close(train(optimizer), expected, **tolerance)
        resumed = build(copy.deepcopy(weights_of(optimizer)))
    assert steps_taken(optimizer) == 3
    assert as_seen(optimizer) == as_seen(theirs)
    name = cls.__name__
    line = f"compiled_optim: torch.optim.{name} is switched to compiled_optim.{name}\n"
    assert capsys.readouterr().err == line

    resumed.load_state_dict(saved_and_loaded(optimizer))
    unswitched = pickle.loads(pickle.dumps(optimizer))
    expected = train(optimizer, range(3, 5))
    assert_identical(train(resumed, range(3, 5)), expected)
    torch.testing.assert_close(train(unswitched, range(3, 5)), expected, **tolerance)


@pytest.mark.slow
def test_it_runs_compiled_and_is_freed_like_torchs():
    with co.enable(compile=True):
        optimizer = AdamW(make_weights())
    torch.testing.assert_close(train(optimizer), train(theirs := AdamW(make_weights())))
    assert_ran_compiled(pinned_delegate(optimizer))
    assert optimizer.compiled and optimizer.explain().startswith("AdamW runs compiled")
    assert not hasattr(theirs, "compiled") and pinned_delegate(theirs) is None
    weights_of(optimizer)[0].optimizer = optimizer  # as a hook that steps would refer to it
    weight = weakref.ref(weights_of(optimizer)[0])
    del optimizer
    gc.collect()
    assert weight() is None


def test_a_block_ends_and_options_add_up(capsys):
    def surroundings():
        methods = [
            vars(torch.optim.Optimizer)[n] for n in ("__init__", "__setstate__", "zero_grad")
        ]
        return dict(os.environ), methods, dict(vars(torch.amp.GradScaler))

    before = surroundings()
    with co.enable(state_bits=16):
        with co.enable(precision="master"):
            inner = AdamW(make_weights())
        outer = AdamW(make_weights())
        train(inner)
    assert (
        pinned_delegate(inner).defaults.items() >= {"state_bits": 16, "precision": "master"}.items()
    )
    assert (
        pinned_delegate(outer).defaults["state_bits"],
        pinned_delegate(outer).defaults.get("precision"),
    ) == (16, None)
    assert capsys.readouterr().err == f"{SWITCHED} with state_bits=16, precision='master'\n"
    assert surroundings() == before
    assert pinned_delegate(AdamW(make_weights())) is None


@pytest.mark.parametrize("precision", [None, "native"])
def test_the_notice_says_when_weights_are_rounded_at_random(precision, capsys):
    with co.enable(precision=precision):
        train(AdamW(make_weights(dtype=torch.bfloat16)))
    assert ("rounded at random" in capsys.readouterr().err) == (precision is None)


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
    assert pinned_delegate(AdamW(make_weights())) is None


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({}, torch.float32),
        ({"state_bits": 8}, torch.float32),
        ({"precision": "master"}, torch.bfloat16),
    ],
    ids=str,
)
def test_a_pickle_needs_no_package_of_ours_and_goes_on_either_way(options, dtype):
    with co.enable(**options):
        train(optimizer := AdamW(make_weights((128, 64), dtype), lr=0.01))
        pickled = pickle.dumps(optimizer)
        copies = [pickle.loads(pickled), copy.deepcopy(optimizer)]
    assert b"compiled_optim" not in pickled
    copies.append(pickle.loads(pickled))
    expected = torch.stack(train(optimizer, range(3, 5)))
    errors = [(torch.stack(train(c, range(3, 5))) - expected).abs().mean() for c in copies]
    assert [steps_taken(c) for c in copies] == [2, 2, 0]
    assert max(errors) < 1e-2
    assert "state_bits" in options or errors[:2] == [0, 0]


def test_subclasses_patches_and_an_assigned_class_all_run(monkeypatch):
    def halving(step):
        def patch(self, closure):
            closure()
            for param in weights_of(self):
                param.grad /= 2
            return step(self)

        return patch

    def script():
        plain = torch.optim.Adamax(make_weights(), lr=0.1, eps=1)
        subclass = type("Halving", (type(plain),), {"step": halving(type(plain).step)})
        assigned, patched = (type(plain)(make_weights(), **plain.defaults) for _ in range(2))
        assigned.__class__ = subclass
        patched.step = MethodType(halving(type(plain).step), patched)
        return [plain, subclass(make_weights(), **plain.defaults), assigned, patched]

    def clamping(self, closure=None, step=torch.optim.Adamax.step):
        loss = step(self, closure)
        for param in weights_of(self):
            param.data.clamp_(-1, 1)
        return loss

    monkeypatch.setattr(torch.optim.Adamax, "step", clamping)
    expected = [*map(train, script())]
    with co.enable():
        optimizers = script()
    torch.testing.assert_close([*map(train, optimizers)], expected)
    assert [*map(steps_taken, optimizers)] == [3] * 4


def test_the_scripts_own_names_turn_nothing_on():
    def script():
        keys = dict(caution=True, seed="mine", state_bits=3, rule=print, ema_decay=0.5, compile=1)
        optimizer = AdamW([{"params": make_weights(), **keys}], lr=0.1)
        optimizer.max_grad_norm, optimizer.grad_norm, optimizer.compiled = 0.01, 0.0, "mine"
        optimizer.load_state_dict(optimizer.state_dict())
        return optimizer, train(optimizer)

    theirs, expected = script()
    with co.enable():
        optimizer, found = script()
    torch.testing.assert_close(found, expected)
    assert (steps_taken(optimizer), optimizer.compiled) == (3, "mine")
    assert as_seen(optimizer) == as_seen(theirs)


def test_a_load_accepts_what_torchs_does():
    train(source := torch.optim.RMSprop(make_weights()))
    with co.enable(state_bits=16):
        optimizer = AdamW(make_weights())
    optimizer.load_state_dict(source.state_dict())
    torch.testing.assert_close(optimizer.state_dict()["state"], source.state_dict()["state"])
    with pytest.raises(KeyError, match="betas"):
        train(optimizer)


def test_short_lived_optimizers_keep_torchs_step_and_runs_repeat():
    def script(dtype=torch.float32):
        weights, taken = make_weights(dtype=dtype), []
        with co.enable():
            for steps in [2] * 6 + [PAYBACK_STEPS + 2]:
                train(optimizer := AdamW(weights), range(steps))
                taken.append(steps_taken(optimizer))
        return weights, taken

    (first, taken), (second, _) = script(), script()
    assert taken == [2, 2, 2, 2, 0, 0, 2]
    assert_identical(first, second)


def test_optimizers_that_cannot_wait_take_over_their_forerunners_tables(monkeypatch, request):
    gc.freeze()  # so that each collection below looks only at new objects
    request.addfinalizer(gc.unfreeze)

    def script():
        weights, engines = make_weights(dtype=torch.bfloat16), []
        with co.enable():
            for momentum in [0.5] * 7 + [0]:
                optimizer = torch.optim.SGD(weights, lr=0.1, momentum=momentum)
                train(optimizer, range(2))
                assert (steps_taken(optimizer), bool(optimizer.state)) == (2, bool(momentum))
                engines.append(switched.switches[id(optimizer)].delegate._engine)
                del optimizer
                gc.collect()
        return weights, len(set(engines))

    found, engines = script()
    monkeypatch.setattr(switched, "keep_as_spare", lambda delegate: None)
    expected, without_spares = script()
    assert_identical(found, expected)
    assert (engines, without_spares) == (6, 8)


def test_without_kernels_a_fused_step_stays_torchs(monkeypatch, capsys):
    monkeypatch.delenv("COMPILED_OPTIM_COMPILE")
    monkeypatch.setattr(private, "missing", ["something"])
    monkeypatch.setattr(compile_mode, "warn_once", lambda message: None)
    with co.enable():
        found = train(optimizer := AdamW(make_weights(), fused=True))
    torch.testing.assert_close(found, train(AdamW(make_weights(), fused=True)))
    assert steps_taken(optimizer) == 1 and "no kernels" in capsys.readouterr().err


def test_a_script_that_keeps_exchanging_its_groups_gets_torchs_step(capsys):
    def script():
        optimizer = AdamW([{"params": [weight]} for weight in make_weights()])
        groups = optimizer.param_groups
        for index in range(20):
            optimizer.param_groups = [groups[index % 2]]
            train(optimizer, [index])
        return [group["params"] for group in groups]

    with co.enable():
        found = script()
    torch.testing.assert_close(found, script())
    assert "its parameters or its state keep being replaced" in capsys.readouterr().err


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
    def _init_group(self, group, *lists):
        group["params"][0].grad.mul_(-1)
        return super()._init_group(group, *lists)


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
        (Mine, "tests.Mine is not switched: the script has its own _init_group"),
        (partial(torch.optim.LBFGS, max_iter=2), "LBFGS is not switched: there is no equivalent"),
        (with_overlap, "overlaps"),
        (with_a_later_group, "is not switched: differentiable=True"),
    ],
    ids=["own _init_group", "LBFGS", "refused by the first step", "refused later"],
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


@pytest.mark.slow
@pytest.mark.parametrize("eager_steps", [0, 2])
def test_a_step_that_the_script_gives_to_dynamo_is_torchs(eager_steps, capsys):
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
    lines = re.findall("compiled_optim: .*", capsys.readouterr().err)  # torch logs there too
    assert lines[-1].endswith("SGD is not switched: the script compiles its step")
    assert len(lines) == 1 + bool(eager_steps)


@pytest.mark.slow
def test_a_whole_graph_around_the_step_finds_state_in_torchs_form():
    def script():
        torch.compiler.reset()
        optimizer = torch.optim.Adafactor(make_weights((4096,)))
        for step in (optimizer.step, torch.compile(optimizer.step, backend="eager")):
            for param in weights_of(optimizer):
                param.grad = param.detach().cos()
            step()
        return optimizer

    with co.enable(state_bits=16):
        optimizer = script()
    torch.testing.assert_close(
        weights_of(optimizer), weights_of(theirs := script()), rtol=0, atol=1e-3
    )
    assert as_seen(optimizer) == as_seen(theirs)


@pytest.mark.cuda
@pytest.mark.parametrize("state_bits", [None, 8])
def test_a_graph_of_the_scripts_own_keeps_the_rate_of_its_moment(state_bits):
    def script():
        weight, graphs = torch.zeros(16, 32, device="cuda", requires_grad=True), []
        weight.grad = torch.ones_like(weight)
        optimizer = AdamW([weight], lr=0.0, weight_decay=0, capturable=True)
        optimizer.step()
        for lr in (1.0, 0.01):
            optimizer.param_groups[0]["lr"] = lr
            graphs.append(torch.cuda.CUDAGraph())
            with torch.cuda.graph(graphs[-1]):
                optimizer.step()
        return [(graph.replay(), weight[0, 0].item())[1] for graph in graphs]

    with co.enable(state_bits=state_bits):
        found = script()
    assert found == pytest.approx(script(), rel=0.05 if state_bits else 1e-4)


@pytest.mark.parametrize(
    "cls", [AdamW, partial(torch.optim.SGD, momentum=0.5)], ids=["AdamW", "SGD"]
)
def test_a_fused_optimizer_follows_a_scaler_and_leaves_torchs_gradients(cls):
    def script():
        weights, scaler, grads = make_weights(), torch.amp.GradScaler("cpu"), []
        optimizer = cls(weights, lr=0.1, fused=True)
        for factor in (1.0, torch.inf, 2.0, 3.0):
            optimizer.zero_grad()
            scaler.scale(weights[0].square().sum() * factor + weights[1].sum()).backward()
            if factor == 3:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            grads += [weight.grad for weight in weights]
        return optimizer, [weights, grads, optimizer.state_dict()["state"]]

    with co.enable():
        optimizer, found = script()
    torch.testing.assert_close(found, script()[1])
    assert steps_taken(optimizer) == 4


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
    monkeypatch.setattr(portable, "_DECODE_BATCH_ELEMENTS", 1)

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
            if (pinned_delegate(loader) is None) == (
                pinned_delegate(saver) is None
            ) and options.get("state_bits") != 8:
                assert_identical(found, expected)
            errors = torch.stack(found).float() - torch.stack(expected).float()
            assert errors.abs().mean() < tolerance / 10
            assert [int(entry["step"]) for entry in loader.state.values()] == [5, 5]
        saved, plain = (loader.state_dict() for loader in loaders)
        assert saved["param_groups"] == plain["param_groups"]
        assert saved["state"][0].keys() - {"master_weight"} == {"step", "exp_avg", "exp_avg_sq"}
        sizes = [t.element_size() for t in loaders[0].state[weights_of(loaders[0])[0]].values()]
        assert (1 in sizes) == (options.get("state_bits") == 8)
