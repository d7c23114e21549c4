"""A graphed call has the effects of the plain call, whatever it reads and writes."""

import argparse
import collections
import contextvars
import copy
import dataclasses
import functools
import gc
import operator
import os
import pickle
import queue
import sys
import threading
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributions import MultivariateNormal, Normal
from torch.nn import functional

import compiled_optim as co
from tests.graphs.test_capture_step import batch
from tests.graphs.test_graphed import Loop, assert_as_plain, rehearsed
from tests.support import assert_identical, snapshot

pytestmark = pytest.mark.filterwarnings("error:.*without a graph's speed")
CPU = torch.device("cpu")


class Weight:
    __slots__ = ("value",)

    def __init__(self):
        self.value = 0.5

    def __rmul__(self, other):
        return other * self.value


class Scaled(torch.autograd.Function):
    factor = 1.0

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * Scaled.factor


LIBRARY = types.ModuleType("a_library")
LIBRARY.scale = 1.0


@torch.library.custom_op("tests::scale", mutates_args=())
def scale_op(x: torch.Tensor) -> torch.Tensor:
    return x * LIBRARY.scale


def local_import(x):
    from a_library import scale

    return x * scale


def change_of(kind, loop, monkeypatch):
    """A function of the batch, and a change to what the update reads."""
    args, weight, box, model = argparse.Namespace(a_weight=1.0), Weight(), [1.0], loop.model
    variable, local, name = contextvars.ContextVar("scale", default=1.0), threading.local(), "a"
    groups, first, local.scale = loop.opt.param_groups, model[0], 1.0
    monkeypatch.setitem(sys.modules, "a_library", LIBRARY)
    monkeypatch.setattr(LIBRARY, "scale", 1.0)
    monkeypatch.setattr(Scaled, "factor", 1.0)
    monkeypatch.setenv("A_SCALE", "1")
    first.weight.scale = 1.0
    if kind == "gradient hook":
        first.weight.register_hook(lambda grad: grad * box[0])
    if kind == "node hook":
        loop.node = torch.autograd.graph.get_gradient_edge(first.weight).node
        loop.node.register_prehook(lambda grads: (grads[0] * box[0],))
    if kind == "step hook":
        loop.opt.register_step_post_hook(lambda *_: first.bias.data.mul_(box[0]))

    def same(x):
        return x

    def hooked(x):
        x = x + first.bias[:6]
        x.register_hook(lambda grad: grad * box[0])
        return x

    def matched(x):
        match args:
            case argparse.Namespace(a_weight=scale):
                return x * scale

    class Borg:
        def __init__(self):
            self.__dict__ = vars(args)

    def set_box():
        box[0] = 0.25

    def set_args():
        args.a_weight = 0.25

    def set_library():
        LIBRARY.scale = 0.25

    def halve(*given):
        return given[-1] / 2

    def replace_method():
        first.forward = lambda x: functional.linear(x, first.weight)

    def patch(owner, name, value):
        return lambda: monkeypatch.setattr(owner, name, value)

    return {
        "gradient hook": (same, set_box),
        "node hook": (same, set_box),
        "step hook": (same, set_box),
        "hook on an activation": (hooked, set_box),
        "backward of a function": (lambda x: Scaled.apply(hooked(x)), patch(Scaled, "factor", 3.0)),
        "operator": (lambda x: 2.0 * weight * x, lambda: setattr(weight, "value", 0.25)),
        "replaced operator": (lambda x: 2.0 * weight * x, patch(Weight, "__rmul__", halve)),
        "custom operation": (scale_op, set_library),
        "local import": (local_import, set_library),
        "computed name": (lambda x: x * getattr(args, f"{name}_weight"), set_args),
        "attrgetter": (lambda x: x * operator.attrgetter("a_weight")(args), set_args),
        "or": (lambda x: x * (args or None).a_weight, set_args),
        "copy": (lambda x: x * copy.copy(args).a_weight, set_args),
        "match": (matched, set_args),
        "shared attributes": (lambda x: x * Borg().a_weight, set_args),
        "vars": (lambda x: x * sum(vars(args).values()), set_args),
        "through an iterator": (lambda x: x * next(iter((args,))).a_weight, set_args),
        "new attribute": (lambda x: x * getattr(args, "b", 1), lambda: setattr(args, "b", 2)),
        "weight's attribute": (lambda x: x * first.weight.scale, patch(first.weight, "scale", 2.0)),
        "replaced method": (same, replace_method),
        "patched class": (same, patch(nn.Tanh, "forward", halve)),
        "patched function": (same, patch(torch, "tanh", halve)),
        "new forward hook": (same, lambda: first.register_forward_hook(halve)),
        "new gradient hook": (same, lambda: first.weight.register_hook(torch.neg)),
        "new step hook": (
            same,
            lambda: loop.opt.register_step_pre_hook(
                lambda *_: first.weight.grad.neg_() is None or None
            ),
        ),
        "lr": (lambda x: x * [g["lr"] for g in groups][-1], lambda: groups[0].update(lr=0.02)),
        "environment": (
            lambda x: x * float(os.environ["A_SCALE"]),
            lambda: monkeypatch.setenv("A_SCALE", "2"),
        ),
        "context variable": (lambda x: x * variable.get(), lambda: variable.set(2.0)),
        "thread's own": (lambda x: x * local.scale, lambda: setattr(local, "scale", 2.0)),
    }[kind]


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    [
        *("gradient hook", "node hook", "step hook", "hook on an activation", "operator"),
        *("backward of a function", "replaced operator", "custom operation", "local import"),
        *("computed name", "attrgetter", "vars", "through an iterator", "new attribute", "lr"),
        *("weight's attribute", "replaced method", "patched class", "patched function"),
        *("new forward hook", "new gradient hook", "new step hook", "environment"),
        *("context variable", "thread's own", "or", "copy", "match", "shared attributes"),
    ],
)
def test_a_change_is_followed_at_the_next_call(kind, counts):
    def scenario(wrap):
        with pytest.MonkeyPatch.context() as monkeypatch:
            loop = Loop(CPU)
            prepare, change = change_of(kind, loop, monkeypatch)
            update = wrap(lambda x, y: loop.update(prepare(x), y))
            return loop.run(update, 10, lambda number: number == 5 and change())

    assert_as_plain(scenario)
    assert counts == {"captures": 2, "replays": 2}


def test_looking_runs_no_code_that_the_call_does_not(counts):
    asked = []

    class Lazy:
        def __getattr__(self, name):
            asked.append(name)

        @property
        def __class__(self):
            asked.append("class")

    lazy, loop, modules = {"unused": Lazy()}, Loop(CPU), None
    update = rehearsed(lambda x, y: loop.update(x, y) if [*lazy.values()] else lazy["unused"].x)
    Loop(CPU).run(rehearsed(Loop(CPU).update), 4)
    modules = {*sys.modules}
    loop.run(update)
    assert not asked and {*sys.modules} == modules and update.replays == 2


def test_a_large_array_is_watched_by_what_is_read_of_it():
    array = np.zeros((1000, 1000))
    update = rehearsed(lambda x: x * array.shape[0] * len(array) + float(array[3, 4]))
    for number in range(12):
        array[0, 0], array[3, 4] = number, number > 5
        assert update(torch.ones(())) == 10**6 + (number > 5)
    assert update.replays == 4

    whole = rehearsed(lambda x: x * float(array.sum()))
    with pytest.warns(RuntimeWarning, match="all of `array`, which is too large"):
        for number in range(8):
            array[7, 7] = number
            assert whole(torch.ones(())) == array.sum()


@dataclasses.dataclass
class State:
    hidden: torch.Tensor
    calls: int = 0


def test_what_it_writes_is_written_in_every_replay(device, counts):
    def scenario(wrap):
        loop, total = Loop(device), torch.zeros((), device=device)
        recent, history, log = collections.deque(maxlen=3), [], {}
        loop.previous, loop.updates = torch.zeros(8, 6, device=device), 0
        loop.model.hidden = torch.zeros(8, 3, device=device), torch.ones(8, 3, device=device)
        state, table = State(torch.zeros((), device=device)), {"calls": 0, "last": None}

        @wrap
        def update(x, y, state, table):
            nonlocal total
            one, other = loop.model.hidden
            loss = loop.update(x + loop.previous, y + one * other)
            loop.model.hidden = other * 0.5, loop.model(x).detach()
            loop.previous, total = x, total + loss
            loop.updates += 1
            state.hidden = 0.5 * state.hidden + loss
            state.calls += 1
            table["calls"] += 2
            table["last"] = log["stats"] = stats = {"loss": loss, "size": 8}
            recent.append(loss)
            history.append((loss, 1))
            return stats

        results = loop.run(lambda x, y: update(x, y, state, table), 16)
        assert log["stats"] is table["last"]
        written = [total, [*recent], history, log, table, vars(state), loop.updates]
        return results, written, loop.previous, loop.model.hidden

    assert_as_plain(scenario)
    assert counts["captures"] == 1 and counts["replays"] >= 10


def test_a_full_deque_that_it_also_reads_is_carried(device, counts):
    def scenario(wrap):
        recent = collections.deque(maxlen=2)
        smooth = wrap(lambda x: recent.append(x * 2) or sum(recent))
        return [smooth(torch.full((2,), float(n), device=device)) for n in range(10)], [*recent]

    assert_as_plain(scenario)
    assert counts["replays"] >= 4


@pytest.mark.slow
def test_a_tensor_that_is_put_where_nothing_can_watch_is_named():
    hidden = queue.SimpleQueue()
    update = rehearsed(lambda x: hidden.put(x.exp()))
    with pytest.warns(RuntimeWarning, match=r"(?s)keeps a tensor.*hidden.put\(x.exp"):
        for _ in range(8):
            update(torch.ones(2))
    assert hidden.qsize() == 8


def test_one_tensor_may_be_passed_twice(device, counts):
    def scenario(wrap):
        add = wrap(lambda one, other: one.add_(1) * other)
        tensors = [torch.full((2,), float(n), device=device) for n in range(3)]
        return [add(tensors[0], tensors[number // 6 % 2]) for number in range(18)], tensors

    assert_as_plain(scenario)
    assert counts["captures"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("start", [0, 6])
def test_an_argument_that_overlaps_what_it_changes_is_never_copied(start):
    def scenario(wrap):
        memory = torch.zeros(4)
        update = wrap(lambda x: memory.add_(1).sum() + x.sum())
        return [update(memory[1:] if number >= start else torch.ones(3)) for number in range(14)]

    with pytest.warns(RuntimeWarning, match="shares memory"):
        assert_as_plain(scenario)


@pytest.mark.slow
@pytest.mark.parametrize("keep", [lambda g: g, torch.Tensor.detach, lambda g: g[0]])
def test_a_gradient_that_the_caller_keeps_stays_valid(keep, device, counts):
    def scenario(wrap):
        loop, kept = Loop(device), []
        backward = wrap(lambda x, y: functional.mse_loss(loop.model(x), y).backward())
        for number in range(12):
            loop.opt.zero_grad()
            backward(*batch(number, device))
            kept += [keep(loop.model[0].weight.grad)] if number > 5 else []
        return kept

    assert_as_plain(scenario)
    assert counts == {"captures": 2, "replays": 7}


def test_a_gradient_whose_data_the_caller_replaces_is_renewed(device):
    def scenario(wrap):
        loop = Loop(device)
        backward = wrap(lambda x, y: functional.mse_loss(loop.model(x), y).backward())
        for number in range(9):
            loop.opt.zero_grad()
            backward(*batch(number, device))
            for param in loop.model.parameters():
                param.grad.data = param.grad.data.clamp(-0.1, 0.1)
            loop.opt.step()
        return snapshot(loop.opt)

    assert_as_plain(scenario)


def test_the_gradient_of_an_argument_reaches_the_caller(device, counts):
    def scenario(wrap):
        model, inputs = Loop(device).model.requires_grad_(False), []
        attack = wrap(lambda x: model(x.requires_grad_()).square().sum().backward())
        for number in range(6):
            inputs.append(batch(number, device)[0])
            attack(inputs[-1])
        return [x.grad for x in inputs]

    assert_as_plain(scenario)
    assert counts == {"captures": 1, "replays": 2}


def test_microbatches_replay_with_the_step_outside(device):
    def scenario(wrap):
        loop = Loop(device)
        loop.micro = wrap(lambda x, y: functional.mse_loss(loop.model(x), y).backward())
        for number in range(40):
            loop.micro(*batch(number, device))
            if number % 4 == 3:
                loop.opt.step()
                loop.opt.zero_grad()
        assert wrap is not rehearsed or loop.micro.replays >= 25
        return snapshot(loop.opt)

    assert_as_plain(scenario)


def test_train_inside_is_repeated_after_eval_outside(device, counts):
    def scenario(wrap):
        loop = Loop(device, layer=nn.Dropout)
        update = wrap(lambda x, y: loop.model.train() and loop.update(x, y))
        result = loop.run(update, 8, lambda number: number > 4 and loop.model.eval())
        return result, [module.training for module in loop.model.modules()]

    assert_as_plain(scenario)
    assert counts == {"captures": 1, "replays": 4}


def test_a_gan_may_freeze_its_critic(device, counts):
    def scenario(wrap):
        critic, generator = Loop(device), nn.Linear(6, 6).to(device)
        optimizer = co.SGD(generator.parameters(), lr=0.1, compile=False)

        @wrap
        def update(x, y):
            critic.model.requires_grad_(True)
            critic.update(generator(x).detach(), y)
            critic.model.requires_grad_(False)
            optimizer.zero_grad()
            critic.model(generator(x)).mean().backward()
            optimizer.step()

        return critic.run(update, 8), generator.weight, critic.model[0].weight.requires_grad

    assert_as_plain(scenario)
    assert counts == {"captures": 1, "replays": 4}


@pytest.mark.slow
@pytest.mark.parametrize("form", ["tensor", "computed", "float"])
def test_an_lr_that_it_sets_is_used_and_left(form, device, counts):
    def set_lr(optimizer, lr):
        for group in optimizer.param_groups:
            group["lr"] = lr * 0.5 if form == "computed" else lr

    def scenario(wrap):
        loop, left = Loop(device), []
        update = wrap(lambda x, y, lr: set_lr(loop.opt, lr) or loop.update(x, y))
        for number in range(18):
            lr = torch.tensor(0.1 / (1 + number), device=device)
            update(*batch(number, device), [0.1, 0.001][number // 6 % 2] if form == "float" else lr)
            left.append(loop.opt.param_groups[0]["lr"])
        return snapshot(loop.opt), left

    assert_as_plain(scenario)
    assert counts["captures"] == 1 + (form == "float") and counts["replays"] >= 9


def test_entries_that_it_never_reads_may_differ(counts):
    update = rehearsed(lambda batch: batch["x"] * batch["scale"])
    for number in range(6):
        batch = {"x": torch.full((2,), number), "scale": 2, "paths": [f"{number}.png"] * number}
        assert update(batch).tolist() == [2 * number] * 2
    assert update.replays == 2


def test_objects_that_it_makes_may_be_returned_and_stored(device, counts):
    def scenario(wrap):
        loop = Loop(device)

        @wrap
        @torch.no_grad()
        def policy(x):
            loop.policy = Normal(loop.model(x), x[:, :3].exp(), validate_args=False)
            return loop.policy

        policies = [(policy(batch(number, device)[0]), loop.policy) for number in range(6)]
        return [(one.entropy(), other.mean) for one, other in policies]

    assert_as_plain(scenario)
    assert counts == {"captures": 1, "replays": 2}


class Agent(Loop):
    @rehearsed
    def learn(self, x, y):
        return self.update(x, y)


@pytest.mark.slow
def test_each_object_has_graphs_of_its_own_that_go_with_it(device):
    agents = [Agent(device) for _ in range(6)]
    for number in range(6):
        for agent in agents:
            agent.learn(*batch(number, device))
    assert [agent.learn.replays for agent in agents] == [2] * 6
    assert agents[0].learn.explain().startswith("learn(): 2 replays, 3 plain calls, 1 capture")
    copies = copy.copy(agents[0]), copy.deepcopy(agents[0]), pickle.loads(pickle.dumps(agents[0]))
    assert [each.learn.replays for each in copies] == [0] * 3
    weights = [weakref.ref(agent.model[0].weight) for agent in agents]
    del agents, agent, copies
    gc.collect()
    assert not any(weight() is not None for weight in weights)


def test_an_audit_finds_what_nothing_can_watch(tmp_path, device):
    file, loop = tmp_path / "scale", Loop(device)
    file.write_text("1.0")

    @rehearsed
    def update(x, y):
        scaled = x * float(file.read_text())
        return loop.update(scaled, y)

    loop.run(update, 15)
    file.write_text("2.5")
    with pytest.raises(RuntimeError, match=r"(?s)2\.5.*1\.0.*scaled = x \*.*last 16 calls"):
        loop.run(update, 100)
    assert_identical(rehearsed(lambda: loop.model[0].bias)(), loop.model[0].bias.detach())
    loop.run(update, 6)


def test_audits_grow_rare_and_never_rarer_than_every_thousandth_call():
    update, x, real = rehearsed(torch.neg), torch.ones(2), []
    for number in range(3200):
        before = update.replays
        update(x)
        real += [number] * (update.replays == before)
    assert real[:7] == [0, 1, 2, 3, 12, 29, 62] and np.diff(real).max() == 1000 == np.diff(real)[-1]


def test_what_changes_unwatched_at_every_call_never_replays(tmp_path):
    file = tmp_path / "scale"
    update = rehearsed(lambda x: x * float(file.read_text()))
    with pytest.warns(RuntimeWarning, match="cannot be watched"):
        for number in range(12):
            file.write_text(str(number))
            assert update(torch.ones(())) == number
    assert update.replays == 0


@pytest.mark.slow
def test_explain_gives_each_cause_and_strict_raises():
    scale = 1.0
    update, strict = (rehearsed(lambda x: x * scale, strict=each) for each in (False, True))
    for scale in [1.0] * 14 + [2.0] * 5:
        assert update(torch.ones(())) == strict(torch.ones(())) == scale
    text = update.explain()
    assert text.startswith("<lambda>(): 10 replays, 7 plain calls, 2 captures")
    assert all(part in text for part in ("6  warming up", "1  an audit", "1  `scale`"))
    with pytest.raises(RuntimeError, match=r"strict=True.*`scale` keeps changing"):
        for scale in range(10):  # noqa: B007
            strict(torch.ones(()))
    with pytest.raises(RuntimeError, match="a CPU needs compile=True or rehearse=True"):
        co.graphed(torch.neg, strict=True)(torch.ones(2))


def test_a_refusal_lists_every_obstacle_with_advice_that_works():
    def score(x, covariance):
        x.sum().item()
        x = x[x > -9].view(2)
        return MultivariateNormal(x, covariance, validate_args=False).entropy()

    def mended(x, covariance):
        factor = torch.linalg.cholesky_ex(covariance)[0]
        return MultivariateNormal(x, scale_tril=factor, validate_args=False).entropy()

    update, given = rehearsed(score), (torch.ones(2), torch.eye(2))
    with pytest.raises(RuntimeError, match="for 3 reasons") as caught:
        for _ in range(4):
            update(*given)
    parts = ("x.sum().item()", "x[x > -9]", "MultivariateNormal(x", "multivariate_normal.py")
    assert all(part in str(caught.value) for part in (*parts, "cholesky_ex"))
    assert "Give the distribution validate_args=False" not in str(caught.value)
    update = rehearsed(mended)
    assert_identical([update(*given) for _ in range(6)], [score(*given)] * 6)
    assert update.replays == 2


def test_a_kernel_that_passes_torch_by_is_not_left_out_of_a_rehearsal():
    def native(x):
        out = torch.empty_like(x)
        np.ctypeslib.ctypes.memmove(out.data_ptr(), x.data_ptr(), x.nbytes)
        return out * 2

    update = rehearsed(native)
    with pytest.raises(RuntimeError, match="custom_op"):
        for _ in range(4):
            update(torch.ones(2))


def changes(loop, settings):
    first, groups = loop.model[0], loop.opt.param_groups
    return [
        lambda: None,
        lambda: settings.update(scale=3 - settings["scale"]),
        lambda: settings.update(size=12 - settings["size"]),
        lambda: groups[0].update(lr=groups[0]["lr"] * 0.9),
        lambda: loop.model.train(not loop.model.training),
        lambda: first.bias.requires_grad_(not first.bias.requires_grad),
        lambda: first.register_forward_hook(lambda *given: given[-1] * 0.9),
        lambda: first.weight.register_hook(lambda grad: grad * settings["scale"]),
        lambda: setattr(first.weight, "data", first.weight.data * 0.9),
        lambda: setattr(loop, "carried", loop.carried + 1),
        lambda: loop.kept.append(first.weight.grad),
        loop.opt.zero_grad,
        lambda: loop.opt.load_state_dict(copy.deepcopy(loop.opt.state_dict())),
    ]


@pytest.mark.slow
@settings(max_examples=12)
@given(st.lists(st.tuples(st.integers(0, 12), st.sampled_from([1, 2, 6])), min_size=3, max_size=5))
def test_any_sequence_of_changes_gives_the_plain_loops_results(sequence):
    def scenario(wrap):
        loop, settings, results = Loop(CPU, layer=nn.Dropout), {"scale": 1, "size": 8}, []
        loop.carried, loop.kept = torch.zeros(()), []

        @wrap
        def update(x, y):
            loop.carried = loop.update(x * settings["scale"], y + loop.carried) * 0.1
            return loop.carried

        for index, calls in [(0, 5), *sequence]:
            changes(loop, settings)[index]()
            results += [
                update(*batch(len(results) + n, CPU, settings["size"])) for n in range(calls)
            ]
        return results, snapshot(loop.opt), loop.kept

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*without a graph's speed")
        assert_as_plain(scenario)


def test_a_loss_that_is_stored_with_its_history_is_no_obstacle(device, counts):
    def scenario(wrap):
        loop = Loop(device, functools.partial(co.AdamW, lr=0.1))

        def update(x, y):
            loop.loss = functional.mse_loss(loop.model(x), y)
            return loop.descend(loop.loss)

        return loop.run(wrap(update), 15)

    assert_as_plain(scenario)
    assert counts == {"captures": 1, "replays": 10}
