"""graphed beside the plain loop: rehearsed on a CPU, and with a real graph on CUDA."""

import contextlib
import copy
import dataclasses
import functools
import gc
import queue
import random
import types
import weakref
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Categorical, Normal
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import compiled_optim as co
from compiled_optim.graphs.capture.backends import CudaBackend, backend_for
from compiled_optim.graphs.replay.cuda_graph import CudaGraph
from tests.graphs.simulation import simulate_graphs
from tests.graphs.test_capture_step import CHANGES, Trainer, assert_same, batch
from tests.support import assert_identical, assert_ran_compiled, snapshot
from tests.table import BY_NAME, MAIN, STEP_KINDS, over

pytestmark = pytest.mark.filterwarnings("error:.*without a graph's speed")
rehearsed = functools.partial(co.graphed, rehearse=True)
ENTROPY = 0.5


class Loop:
    """A small model, its optimizer, and an update in which `term` is added to the loss."""

    def __init__(self, device, optimizer=None, layer=nn.Tanh):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(6, 8), layer(), nn.Linear(8, 3)).to(device)
        optimizer = optimizer or functools.partial(co.AdamW, lr=0.1, compile=False)
        self.opt, self.device = optimizer(self.model.parameters()), device

    def descend(self, loss):
        self.opt.zero_grad()
        loss.backward()
        self.opt.step()
        return loss.detach()

    def update(self, x, y):
        return self.descend(functional.mse_loss(self.model(x), y))

    def run(self, update, calls=6, before=lambda number: None):
        results = []
        for number in range(calls):
            before(number)
            torch.manual_seed(number)
            results.append(update(*batch(number, self.device)))
        return results, snapshot(self.opt), self.model.state_dict()


def assert_as_plain(scenario, exact=True):
    """`scenario` takes a decorator for its update, and returns nested tensors."""
    compare = assert_identical if exact else torch.testing.assert_close
    compare(scenario(rehearsed), scenario(lambda function: function))


def trainers(name, device, **options):
    ours, plain = (Trainer(BY_NAME[name], device, helper=False, **options) for _ in range(2))
    ours.step = rehearsed(ours.plain_step)
    return ours, plain


@pytest.mark.slow
@over([config for config in STEP_KINDS if config in MAIN], exhaustive=MAIN)
def test_it_equals_the_plain_loop_with_batch_norm_dropout_and_a_scheduler(config, device, counts):
    ours, plain = trainers(config.name, device, compile=device.type == "cuda")
    assert_identical(ours.run(range(6)), plain.run(range(6)))
    assert_same(ours, plain)
    assert counts == {"captures": 1, "replays": 2}


@pytest.mark.slow
@over(["adamw", "lamb"])
def test_compiled_steps_are_replayed(config, device, counts):
    ours, plain = trainers(config.name, device, compile=True)
    assert_identical(ours.run(range(7)), plain.run(range(7)))
    assert_same(ours, plain)
    assert_ran_compiled(ours.opt)
    assert counts == {"captures": 1, "replays": 3}


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
def test_no_change_makes_a_stale_step(change, device, counts):
    ours, plain = trainers("adamw", device)
    for trainer in (ours, plain):
        trainer.run(range(5))
        with (
            pytest.warns(RuntimeWarning, match="shapes")
            if (change == "other_shapes" and trainer is ours)
            else torch.enable_grad()
        ):
            CHANGES[change](trainer)
        trainer.run(range(5, 11))
    assert_same(ours, plain)
    assert counts["replays"] >= 2


def replace_a_moment(opt):
    entry = next(iter(opt.state.values()))
    entry["exp_avg"] = entry["exp_avg"] * 3


def move_a_moment(opt):
    moment = next(iter(opt.state.values()))["exp_avg"]
    moment.data = moment * 3


def step_once_with_another_lr(opt):
    lr, opt.param_groups[0]["lr"] = opt.param_groups[0]["lr"], 0.5
    opt.step()
    opt.param_groups[0]["lr"] = lr


EDITS = {
    **{f.__name__: f for f in (replace_a_moment, move_a_moment, step_once_with_another_lr)},
    "limit": lambda opt: setattr(opt, "max_grad_norm", 0.01),
    "dropped weight": lambda opt: opt.param_groups[0]["params"].pop(),
    "new groups": lambda opt: setattr(opt, "param_groups", [{**opt.param_groups[0], "lr": 0.5}]),
}


@pytest.mark.slow
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_seen_after_replays_in_which_nothing_has_changed(edit, device, counts):
    def scenario(wrap):
        loop = Loop(device, functools.partial(co.AdamW, lr=0.1, max_grad_norm=1.0, compile=False))
        return loop.run(wrap(loop.update), 14, lambda n: n == 8 and EDITS[edit](loop.opt))

    assert_as_plain(scenario)
    assert counts["replays"] >= 6


def test_the_cuda_recorder_gives_each_graph_a_side_stream_of_its_own(monkeypatch, counts):
    streams = simulate_graphs(monkeypatch)
    ours, plain = trainers("adamw", torch.device("cpu"))
    for size in (8, 4):
        assert_identical(ours.run(range(6), size), plain.run(range(6), size))
    assert len({*streams.captured, streams.default}) == 3
    assert counts == {"captures": 2, "replays": 4}


def test_a_cpu_only_calls_the_function_unless_it_rehearses(counts):
    loop = Loop(torch.device("cpu"))
    update = co.graphed(lambda x, y: loop.update(x, y).item())
    assert all(isinstance(update(*batch(0, "cpu")), float) for _ in range(5)) and not counts


Pair = namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Record:
    pair: Pair
    scale: float


def test_nested_arguments_and_results_stay_valid(device, counts):
    def scenario(wrap):
        loop = Loop(device)

        @wrap
        def update(record, *, extras):
            x, y = (each.to(device) for each in record.pair)
            loss = loop.update(x * record.scale, y + extras["shift"][0])
            return {"record": Record(Pair(loss, loss > 1), 3.0), "more": [x.argmax(), None]}

        def call(number):
            extras = {"shift": [torch.tensor(float(number))]}
            return update(Record(Pair(*batch(number, "cpu")), 2.0), extras=extras)

        results = [call(number) for number in range(7)]
        return [
            (r["record"].pair.x, r["record"].pair.y, r["record"].scale, r["more"]) for r in results
        ]

    assert_as_plain(scenario)
    assert counts == {"captures": 1, "replays": 3}


def test_a_method_may_be_decorated_and_models_may_be_arguments(device, counts):
    class Agent(Loop):
        @co.graphed(rehearse=True, warmup=2)
        def learn(self, x, y):
            return self.update(x, y)

    first, second, plain = (Agent(device) for _ in range(3))
    expected = plain.run(plain.update)
    assert_identical([first.run(first.learn), second.run(second.learn)], [expected] * 2)
    assert counts == {"captures": 2, "replays": 6}


def test_an_argument_that_is_changed_in_place_is_changed_for_the_caller(device):
    def scenario(wrap):
        loop, totals = Loop(device), [torch.zeros(()), torch.ones((), device=device)]
        update = wrap(lambda x, y, total: total.add_(loop.update(x, y).to(total.device)) * 1)
        for number in range(8):
            update(*batch(number, device), totals[number % 2])
        return totals

    assert_as_plain(scenario)


class Schedule:
    kept_in_class = 0.5

    def __init__(self):
        self.weight, self.unread = 0.5, 0

    @property
    def doubled(self):
        return 2 * self.weight


def weight_of(settings):
    return settings.weight


def global_entropy():
    return ENTROPY


def reader(kind, device, monkeypatch):
    """A function that reads a number in some way, and one that sets that number."""
    number, schedule, space = 0.5, Schedule(), types.SimpleNamespace(loss={"weights": [0.5]})
    tensor, on_host = torch.tensor(0.5, device=device), torch.tensor(0.5)
    array, table, dropout = np.array([0.5]), {"a": 0.5}, nn.Dropout(0.5)

    def set_number(value):
        nonlocal number
        number = value

    def rebind(value):
        nonlocal tensor
        tensor = torch.tensor(value, device=device)

    set_weight = functools.partial(setattr, schedule, "weight")
    return {
        "closure": (lambda: number, set_number),
        "flag": (lambda: 2.0 if number is True else 3.0, lambda value: set_number(value > 0.3)),
        "global": (global_entropy, lambda value: monkeypatch.setitem(globals(), "ENTROPY", value)),
        "attribute": (lambda: schedule.weight, set_weight),
        "property": (lambda: schedule.doubled, set_weight),
        "helper": (lambda: weight_of(schedule), set_weight),
        "getattr": (lambda: sum(getattr(schedule, name) for name in ("weight",)), set_weight),
        "partial": (functools.partial(weight_of, schedule), set_weight),
        "class": (
            lambda: schedule.kept_in_class,
            lambda value: monkeypatch.setattr(Schedule, "kept_in_class", value),
        ),
        "path": (lambda: space.loss["weights"][0], lambda v: space.loss.update(weights=[v])),
        "new key": (lambda: sum(table.values()), lambda value: table.setdefault(value, value)),
        "array": (lambda: float(array[0]), array.fill),
        "rebound tensor": (lambda: tensor, rebind),
        "tensor": (lambda: tensor, tensor.fill_),
        "host tensor": (lambda: on_host, on_host.fill_),
        "module": (
            lambda: dropout(torch.ones(9, device=device)).sum(),
            functools.partial(setattr, dropout, "p"),
        ),
    }[kind]


@pytest.mark.slow
@pytest.mark.every_cuda_case
@pytest.mark.parametrize(
    "kind",
    [
        *("closure", "flag", "global", "attribute", "property", "helper", "getattr", "partial"),
        *("class", "path", "new key", "array", "rebound tensor", "tensor", "host tensor", "module"),
    ],
)
def test_a_change_to_what_it_reads_is_followed(kind, device, counts, monkeypatch):
    def scenario(wrap):
        loop, (get, put) = Loop(device), reader(kind, device, monkeypatch)
        update = wrap(lambda x, y: loop.update(x * get(), y))
        return loop.run(update, 10, lambda n: n % 5 or put(0.25 if n else 0.5))

    assert_as_plain(scenario)
    is_in_place = kind == "tensor" or (kind, device.type) == ("host tensor", "cpu")
    assert counts == (
        {"captures": 1, "replays": 6} if is_in_place else {"captures": 2, "replays": 2}
    )


def test_what_it_does_not_read_may_change_at_every_call(device, counts):
    loop, schedule, log = Loop(device), Schedule(), {"step": 0, "scale": 2.0}

    @rehearsed
    def update(x, y):
        return loop.update(x * weight_of(schedule) * log["scale"], y)

    loop.run(update, before=lambda n: (log.update(step=n), setattr(schedule, "unread", n)))
    assert counts == {"captures": 1, "replays": 2}


@pytest.mark.slow
@pytest.mark.parametrize("warmup", [2, 3])
def test_tensors_that_it_assigns_are_this_calls_and_stay_valid(warmup, device, counts):
    def scenario(wrap):
        loop, log, last, kept = Loop(device), {}, None, []

        def update(x, y, scale):
            nonlocal last
            log["loss"] = loop.loss = last = loop.update(x * scale, y)

        update = wrap(update, warmup=warmup) if wrap is rehearsed else update
        for number in range(16):
            update(*batch(number, device), number % 2)
            kept += log["loss"], loop.loss, last
        return kept

    assert_as_plain(scenario)
    assert counts["captures"] == 2 and counts["replays"] >= 4


def test_a_hyperparameter_that_lasts_for_one_step_is_refused(device):
    loop = Loop(device)

    def update(x, y):
        for lr in (0.1, 0.01):
            loop.opt.param_groups[0]["lr"] = lr
            loop.update(x, y)

    with pytest.raises(RuntimeError, match=r"(?s)hyper-parameters that it then.*self\.opt\.step"):
        loop.run(rehearsed(update), 8)


def test_sparse_gradients_and_inference_are_replayed(device, counts):
    def scenario(wrap):
        loop = Loop(device, functools.partial(co.SGD, lr=0.1, momentum=0.9, compile=False))
        table = nn.Embedding(6, 6, sparse=True).to(device)
        loop.opt.add_param_group({"params": table.parameters()})
        update = wrap(lambda x, y: loop.update(table(x.argmax(1)), y))
        act = wrap(torch.inference_mode()(lambda x: loop.model(x).softmax(1).multinomial(1)))
        return loop.run(lambda x, y: (update(x, y), act(x)))

    assert_as_plain(scenario, exact=False)
    assert counts == {"captures": 2, "replays": 4}


def test_each_value_of_a_flag_keeps_its_graph(device, counts):
    def scenario(wrap):
        loop = Loop(device, layer=nn.Dropout)
        return loop.run(wrap(loop.update), 12, lambda number: loop.model.train(number % 2 == 0))

    assert_as_plain(scenario)
    assert counts == {"captures": 2, "replays": 4}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["closure", "rebound tensor"])
def test_a_change_at_every_call_is_followed_and_named(kind, device, counts, monkeypatch):
    def scenario(wrap):
        loop, (get, put) = Loop(device), reader(kind, device, monkeypatch)
        return loop.run(wrap(lambda x, y: loop.update(x * get(), y)), 8, lambda n: put(n / 8))

    with pytest.warns(
        RuntimeWarning, match="`(number|tensor)` keeps changing.*as a tensor"
    ) as said:
        assert_as_plain(scenario)
    assert [warning.filename for warning in said] == [__file__] and not counts


def side_effect(kind, loop):
    scheduler = torch.optim.lr_scheduler.ExponentialLR(loop.opt, 0.5)
    history, state, numbers = [], types.SimpleNamespace(count=0), iter(range(99))
    average, own, array = torch.zeros((), device=loop.device), np.random.default_rng(0), np.zeros(2)
    random.seed(0), np.random.seed(0)

    def count():
        state.count += 1
        return state.count

    def move():
        average.data = average + 1
        return average

    def seeded():
        generator = torch.Generator(loop.device).manual_seed(1)
        return torch.rand((), generator=generator, device=loop.device)

    return {
        "changes `average.data`": move,
        "changes `state.count`": count,
        "changes `history`": lambda: history.append(1) or len(history),
        "changes `scheduler": lambda: scheduler.step() or 1,
        "changes `numbers`": lambda: next(numbers),
        "changes `array`": lambda: float(np.add(array, 1, out=array).sum()),
        "draws from `random`": lambda: 2 if random.random() < 1e-9 else 1,
        "draws from `np.random`": lambda: np.random.beta(1, 1),
        "draws from `own`": lambda: own.uniform(),
        "seeds a generator": seeded,
    }[kind]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")
@pytest.mark.parametrize(
    "kind",
    [
        *(f"changes `{name}`" for name in ("state.count", "average.data", "history", "numbers")),
        *("changes `scheduler", "changes `array`", "seeds a generator"),
        *(f"draws from `{name}`" for name in ("random", "np.random", "own")),
    ],
)
def test_python_state_that_it_changes_itself_is_never_frozen(kind, device, counts):
    def scenario(wrap):
        loop = Loop(device)
        effect = side_effect(kind, loop)
        return loop.run(wrap(lambda x, y: loop.update(x * effect(), y)), 7)

    with pytest.warns(RuntimeWarning, match=kind):
        assert_as_plain(scenario)
    assert not counts


def one():
    """What torch before 2.16 also makes of the number in `x[indices] = 1.0`."""
    return torch.tensor(1.0)


OBSTACLES = {
    "item": (lambda out: out.sum().item(), "reads a tensor's value"),
    "if": (lambda out: 1 if out.sum() > 0 else 2, "reads a tensor's value"),
    "tolist": (lambda out: out.tolist(), "reads a tensor's value"),
    "numpy": (lambda out: out.detach().cpu().numpy(), "reads a tensor's value"),
    "print": (lambda out: f"{out}", "reads a tensor's value"),
    "mask": (lambda out: out[out > 0], "shape depends on data"),
    "unique": (lambda out: out.detach().unique(), "shape depends on data"),
    "upload": (lambda out: torch.tensor(0.5, device=out.device), "from the host"),
    "list": (lambda out: torch.tensor([1.0, 2.0]).to(out.device), "from the host"),
    "element": (lambda out: out.detach().__setitem__((0, 0), one()), "from the host"),
    "positions": (lambda out: out.detach().__setitem__(out.argmax(1), one()), "from the host"),
    # It is the default, until an earlier test's torch.compile switches it off.
    "validation": (lambda out: Categorical(logits=out, validate_args=True), "validate_args=False"),
    "sample": (lambda out: Normal(out, out.exp(), validate_args=False).sample(), "rsample"),
    "inverse": (lambda out: torch.linalg.inv(out[:3]), "reads a tensor's value"),
}


@pytest.mark.slow
@pytest.mark.every_cuda_case
@pytest.mark.parametrize("kind", OBSTACLES)
def test_what_no_graph_can_hold_is_shown_before_a_capture(kind, device, counts):
    loop, (obstacle, cause) = Loop(device), OBSTACLES[kind]
    update = rehearsed(lambda x, y: (obstacle(loop.model(x)), loop.update(x, y))[1])
    before = loop.run(update, 3)[1]
    with pytest.raises(RuntimeError, match=cause) as caught:
        update(*batch(0, device))
    assert f'File "{__file__}", line {obstacle.__code__.co_firstlineno}' in str(caught.value)
    assert f'"{kind}": (lambda out' in str(caught.value) and not counts
    assert_identical(snapshot(loop.opt), before)


def masked(x):
    x = x.clone()
    x[x > 1] = 0.0
    x[0] = 2.0
    return x


FINE = {
    "one_hot": lambda loop, x: loop.model(functional.one_hot(x.argmax(1), 6).float()),
    "masked assignment": lambda loop, x: loop.model(masked(x)),
    "indexing": lambda loop, x: loop.model(x[x[:, 0].argsort()]),
    "rsample": lambda loop, x: Normal(loop.model(x), x[:, :3].exp(), validate_args=False).rsample(),
    "checkpoint": lambda loop, x: checkpoint(loop.model, x, use_reentrant=False),
    "autocast": lambda loop, x: torch.autocast(x.device.type, torch.bfloat16)(loop.model)(
        x
    ).float(),
    "penalty": lambda loop, x: torch.autograd.grad(
        loop.model(x.requires_grad_()).square().sum(), x, create_graph=True
    )[0][:, :3],
}


@pytest.mark.slow
@pytest.mark.every_cuda_case
@pytest.mark.parametrize("kind", FINE)
def test_what_a_graph_can_hold_is_replayed(kind, device, counts):
    def scenario(wrap):
        loop, forward = Loop(device, layer=nn.Dropout), FINE[kind]
        return loop.run(wrap(lambda x, y: loop.descend((forward(loop, x) - y).square().mean())))

    assert_as_plain(scenario)
    assert counts == {"captures": 1, "replays": 2}


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


LAYERS = {
    "spectral_norm": lambda: nn.utils.spectral_norm(nn.Linear(8, 8)),
    "parametrized": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
    "lstm": lambda: Recurrent(8, 8),
    "attention": lambda: nn.TransformerEncoderLayer(8, 2, 16),
}


@pytest.mark.slow
@pytest.mark.every_cuda_case
@pytest.mark.parametrize("kind", LAYERS)
def test_layers_with_state_of_their_own_are_replayed(kind, device, counts):
    def scenario(wrap):
        loop = Loop(device, layer=LAYERS[kind])
        return loop.run(wrap(loop.update))

    assert_as_plain(scenario)
    assert counts == {"captures": 1, "replays": 2}


@pytest.mark.slow
def test_a_compiled_module_is_replayed_and_stays_compiled(device, counts):
    graphs, runs = [], []

    def backend(graph, _):
        graphs.append(graph)
        return lambda *args: runs.append(1) or graph(*args)

    def scenario(wrap):
        loop = Loop(device)
        if wrap is rehearsed:
            model = torch.compile(loop.model, backend=backend, fullgraph=True)
        else:
            model = loop.model
        result = loop.run(wrap(lambda x, y: loop.descend(functional.mse_loss(model(x), y))), 8)
        runs.clear() if wrap is rehearsed else None
        model(batch(0, device)[0])
        return result

    assert_as_plain(scenario)
    assert counts["captures"] == 1 and counts["replays"] >= 3 and len(graphs) == len(runs) == 1


@pytest.mark.slow
def test_a_scaler_backs_off_and_grows_in_replays(device, counts):
    def scenario(wrap, fused_unscale=True):
        loop = Loop(device, functools.partial(co.AdamW, compile=False, fused_unscale=fused_unscale))
        scaler = torch.amp.GradScaler(device.type, init_scale=4.0, growth_interval=2)
        factor = torch.ones((), device=device)

        @wrap
        def update(x, y):
            loop.opt.zero_grad()
            scaler.scale(functional.mse_loss(loop.model(x), y) * factor).backward()
            scaler.step(loop.opt)
            scaler.update()

        result = loop.run(update, 9, lambda n: factor.fill_(torch.inf if n == 6 else 1))
        assert (scaler.get_scale(), loop.opt.skipped_steps) == (32, int(fused_unscale))
        return result

    assert_as_plain(scenario)
    assert counts == {"captures": 1, "replays": 5}
    with pytest.raises(RuntimeError, match=r"(?s)scaler\.step\(loop\.opt\).*fused_unscale=True"):
        scenario(rehearsed, fused_unscale=False)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"fused": True}])
def test_a_torch_optimizer_that_is_not_capturable_is_shown(options, device):
    loop = Loop(device, functools.partial(torch.optim.Adam, **options))
    with pytest.raises(RuntimeError, match=r"(?s)not capturable.*self\.opt\.step\(\).*convert"):
        loop.run(rehearsed(loop.update))


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9),
        functools.partial(torch.optim.Adam, fused=True, capturable=True),
    ],
    ids=["sgd", "adam"],
)
def test_a_capturable_torch_optimizer_follows_edits_and_a_resume(make, device, counts):
    def scenario(wrap):
        loop = Loop(device, make)

        def edit(number):
            if number == 5:
                loop.opt.param_groups[0]["lr"] = 0.02
            if number == 10:
                loop.opt.load_state_dict(copy.deepcopy(loop.opt.state_dict()))

        return loop.run(wrap(loop.update), 15, edit)

    assert_as_plain(scenario)
    assert counts == {"captures": 3, "replays": 3}


def test_a_schedule_of_a_torch_optimizers_float_points_to_convert(device):
    def scenario(wrap):
        loop = Loop(device, torch.optim.SGD)
        return loop.run(wrap(loop.update), 8, lambda n: loop.opt.param_groups[0].update(lr=n / 80))

    with pytest.warns(RuntimeWarning, match=r"param_groups\[0\]\['lr'\].*convert"):
        assert_as_plain(scenario)


def test_a_step_in_backward_follows_its_schedule(device, counts):
    def scenario(wrap):
        loop = Loop(device)
        model, groups = loop.model, loop.opt.param_groups
        co.step_in_backward(loop.opt)
        update = wrap(lambda x, y: functional.mse_loss(model(x), y).backward())
        return loop.run(update, 8, lambda number: groups[0].update(lr=0.1 / (number + 1)))

    assert_as_plain(scenario)
    assert counts["replays"] >= 3


@pytest.mark.slow
@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_add_up_over_calls_as_in_the_plain_loop(set_to_none, device, counts):
    def scenario(wrap):
        loop, grads = Loop(device), []

        @wrap
        def update(x, y, is_last):
            functional.mse_loss(loop.model(x), y).backward()
            if is_last:
                loop.opt.step()
                loop.opt.zero_grad(set_to_none)

        for number in range(45):
            update(*batch(number, device), number % 3 == 2)
            grads.append(copy.deepcopy(loop.model[0].weight.grad))
        return grads, snapshot(loop.opt)

    assert_as_plain(scenario)
    assert counts["replays"] >= 12


def test_an_optimizers_step_alone_takes_each_new_gradient(device, counts):
    def scenario(wrap):
        loop = Loop(device)
        step = wrap(loop.opt.step)

        def update(x, y):
            loop.opt.zero_grad()
            functional.mse_loss(loop.model(x), y).backward()
            step()

        return loop.run(update, 8)

    assert_as_plain(scenario)
    assert counts["captures"] <= 2 and counts["replays"] >= 3


def test_a_module_and_torchs_own_namespaces_may_be_graphed(device, counts):
    model, x = Loop(device).model, batch(0, device)[0]
    for function in (model, lambda x: torch.ops.aten.relu.default(x) * bool(torch.classes)):
        replayed = rehearsed(function)
        assert_identical([replayed(x * n) for n in range(5)], [function(x * n) for n in range(5)])
    assert counts == {"captures": 2, "replays": 2}


def test_a_gradient_from_outside_is_not_lost(device):
    def scenario(wrap):
        loop = Loop(device)

        @wrap
        def update(x, y):
            functional.mse_loss(loop.model(x), y).backward()
            loop.opt.step()
            loop.opt.zero_grad()

        return loop.run(update, 8, lambda n: n == 6 and loop.model[0].weight.sum().backward())

    assert_as_plain(scenario)


def test_autograd_learns_that_a_replay_has_changed_a_tensor(device):
    target, x = torch.ones(3, device=device), torch.ones(3, device=device, requires_grad=True)
    update = rehearsed(lambda: target.mul_(2).sum())
    assert [update().item() for _ in range(5)] == [6, 12, 24, 48, 96]
    loss = (x * target).sum()
    update()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_autograd_learns_that_a_replay_has_stepped(device):
    loop = Loop(device)
    loop.run(update := rehearsed(loop.update))
    loss = loop.model[0].weight.detach().mul(loop.model[0].bias[0]).sum()
    update(*batch(0, device))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_inner_graphed_function_becomes_part_of_the_outer(device, counts):
    def scenario(wrap):
        loop = Loop(device)
        inner = wrap(loop.update)
        return loop.run(wrap(lambda x, y: inner(x, y) + inner(-x, y)))

    assert_as_plain(scenario)
    assert counts == {"captures": 1, "replays": 2}


def test_dropping_the_function_frees_the_model(device):
    loop = Loop(device)
    update, weight = rehearsed(loop.update), weakref.ref(loop.model[0].weight)
    loop.run(update)
    gc.collect(), gc.disable()
    try:
        del loop, update
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.slow
def test_an_update_that_is_compiled_whole_needs_no_compilation_in_the_capture(monkeypatch, counts):
    """On CUDA that would fail, so the warm-up must meet Dynamo's guards as the capture does."""
    loop, compilations = Loop(torch.device("cpu")), []
    compiled = torch.compile(loop.update, backend=lambda graph, _: compilations.append(1) or graph)
    simulate_graphs(monkeypatch)
    monkeypatch.setattr(CudaGraph, "capturing", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: types.SimpleNamespace(replay=tuple))
    update = rehearsed(compiled)
    while not counts:
        before = len(compilations)
        update(*torch.randn(8, 9).split([6, 3], 1))
    assert before == len(compilations) > 0


def test_what_native_code_hands_out_is_watched_too(device, counts):
    def scenario(wrap):
        loop, hidden = Loop(device, layer=nn.Dropout), queue.SimpleQueue()
        hidden.put(loop)

        def update(x, y):
            hidden.put(found := hidden.get())
            return found.update(x, y)

        def edit(number):
            loop.opt.param_groups[0]["lr"] = 0.1 / (number + 1)
            loop.model.train(number < 7)

        return loop.run(wrap(update), 12, edit)

    assert_as_plain(scenario)
    assert counts == {"captures": 2, "replays": 4}


def test_only_cuda_gets_a_real_graph(monkeypatch):
    simulate_graphs(monkeypatch)
    assert type(backend_for(torch.device("cuda", 0), True, False, "")) is CudaBackend
    assert not any(backend_for(torch.device(kind), True, True, "") for kind in ("mps", "xpu"))


def test_bad_input_is_named():
    x = torch.ones(2, requires_grad=True)
    with pytest.raises(ValueError, match="warmup must be"):
        co.graphed(print, warmup=0)
    with pytest.raises(TypeError, match="takes a function, not list"):
        co.graphed([print])
    with pytest.raises(TypeError, match="process_group must be"):
        co.graphed(print, process_group=[0])
    with pytest.raises(TypeError, match="NumPy array"):
        rehearsed(print)(np.ones(2))
    with pytest.raises(TypeError, match=r"detach\(\) the argument"):
        rehearsed(print)(x * 2)
    with pytest.raises(TypeError, match="compile must be True or False"):
        co.graphed(print, compile="yes")
