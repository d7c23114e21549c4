import copy
import gc
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn

import compiled_optim as co
from compiled_optim.integrations.equivalents import EQUIVALENTS
from compiled_optim.integrations.switch.switched import Switch, pinned_delegate
from compiled_optim.tool.profiler.measurements import state_bytes
from compiled_optim.tool.profiler.turns import Mode, Turns

pytestmark = pytest.mark.usefixtures("eager")


class Slow(torch.optim.Optimizer):
    """Each step costs `seconds` on the fake clock, and may call an inner optimizer."""

    def __init__(self, clock, seconds, inner=None):
        super().__init__([nn.Parameter(torch.ones(3))], {"seconds": seconds})
        self.clock, self.seconds, self.inner = clock, seconds, inner

    def step(self, closure=None):
        self.clock.now += self.seconds
        if self.inner:
            return self.inner.step(closure=closure and (lambda: closure()))
        return closure and closure()


def train(model, optimizer, steps=3):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(4, device=model.weight.device)).square().sum().backward()
        optimizer.step()


def test_several_optimizers_get_their_own_share(clock):
    with co.profile(compare=False) as report:
        first, second = Slow(clock, 1), Slow(clock, 3)
        for _ in range(3):
            clock.now += 6
            first.step()
            second.step()
    figures = [(e.steps, e.step_seconds, e.iteration_seconds, e.share) for e in report.optimizers]
    assert figures == [(3, 1, 10, 0.1), (3, 3, 10, 0.3)]
    assert (report.verdict, report.shares["step"]) == (None, 0.4)


def adam(dtype=torch.float32, **options):
    weight = nn.Parameter(torch.ones(3, dtype=dtype))
    weight.grad = torch.ones_like(weight)
    return torch.optim.Adam([weight], **options)


def test_work_that_comes_now_and_then_counts_in_the_share_and_the_gain(clock, step_costs):
    optimizer = adam()
    with co.profile() as report:
        for index in range(203):
            clock.now += 3 + 60 * (index % 20 == 10)  # with a rollout
            optimizer.step()
    (entry,) = report.optimizers
    assert (entry.step_seconds, report.iteration_seconds, entry.share) == (4, 10, 0.4)
    assert (report.verdict, report.speed_up, report.fused_speed_up) == ("switch", 10 / 7, 10 / 9)
    assert report.same_step and not report.fused_does_as_well
    assert "Switch: an iteration runs at 1.43x its speed (1.43x to 1.43x)" in str(report)
    assert pinned_delegate(optimizer) is None and optimizer.param_groups[0]["fused"] is None


@pytest.mark.parametrize(
    ("costs", "steps", "verdict", "words"),
    [
        ({"ours": 5}, 40, "keep", "No gain worth a change"),
        ({"ours": 3.9}, 40, "keep", "No gain worth a change"),
        ({"fused": 1}, 40, "switch", "fused=True would do as well"),
        ({"building": 300}, 40, "switch", "iterations earn back"),
        ({}, 6, "keep", "too few"),
    ],
)
def test_the_verdict_follows_the_times(clock, step_costs, costs, steps, verdict, words):
    step_costs.update(costs)
    with co.profile(steps=steps) as report:
        optimizer = adam()
        while True:
            clock.now += 6
            optimizer.step()
    assert report.to_dict()["verdict"] == verdict
    assert words in str(report)


def test_building_for_every_new_optimizer_counts_against_the_switch(clock, step_costs):
    step_costs.update(building=100)
    with co.profile() as report:
        for _ in range(20):
            optimizer = adam(torch.bfloat16)  # which never waits for our step
            for _ in range(10):
                optimizer.step()
    assert [(entry.count, entry.steps) for entry in report.optimizers] == [(20, 200)]
    assert (report.verdict, report.speed_up) == ("keep", pytest.approx(4 / 11, rel=0.1))


def test_small_optimizers_add_up(clock, step_costs):
    with co.profile() as report:
        optimizers = [adam() for _ in range(4)]
        for _ in range(40):
            clock.now += 84
            for optimizer in optimizers:
                optimizer.step()
    assert [(entry.count, entry.share) for entry in report.optimizers] == [
        (4, pytest.approx(0.16, 0.05))
    ]
    assert (report.verdict, report.speed_up) == ("switch", pytest.approx(100 / 88))


def test_a_step_that_is_not_torchs_is_found_out(clock, step_costs, monkeypatch):
    def too_far(switch, step=Switch.step):
        switch.optimizer.param_groups[0]["params"][0].data -= 1e-4
        return step(switch)

    monkeypatch.setattr(Switch, "step", too_far)
    with co.profile() as report:
        optimizer = adam()
        for _ in range(40):
            optimizer.step()
    assert (report.verdict, report.same_step, report.speed_up) == ("keep", False, 4)


def test_noise_widens_the_interval():
    turns, noise = Turns(is_comparing=True), torch.Generator().manual_seed(0)
    for _ in range(60):
        turns.end_iteration(
            10 - (turns.mode is Mode.SWITCHED) + torch.randn((), generator=noise).item()
        )
    seconds, margin = turns.saving(Mode.SWITCHED)
    assert abs(seconds - 1) < margin < 1


def test_the_rest_of_the_update_has_its_shares(clock):
    class Costly(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            clock.now += {"clamp": 2, "_amp_foreach_non_finite_check_and_unscale_": 3}.get(
                function.__name__, 0
            )
            return function(*args, **(kwargs or {}))

    model, scaler = nn.Linear(4, 2), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters())
    with co.profile(compare=False) as report, Costly():
        for _ in range(4):
            clock.now += 5
            optimizer.zero_grad()
            scaler.scale(model(torch.ones(4)).sum()).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
    assert report.shares == {"step": 0, "clipping": 0.2, "unscaling": 0.3, "zero_grad": 0}


@pytest.mark.parametrize("seconds", [1e-5, 1e-1])
def test_graphed_is_named_where_operations_are_small(clock, seconds):
    model = nn.Linear(4, 2)
    model.register_forward_hook(lambda *_: setattr(clock, "now", clock.now + seconds))
    with co.profile() as report:
        train(model, torch.optim.SGD(model.parameters()))
    assert ("graphed" in str(report)) == (seconds < 1e-3)


def test_steps_that_overlap_in_threads_are_each_counted_once():
    all_inside = threading.Barrier(3, timeout=30)

    class Waiting(Slow):
        def step(self):
            all_inside.wait()

    with co.profile(compare=False) as report, ThreadPoolExecutor(3) as pool:
        shared, own = Waiting(None, 0), Waiting(None, 0)
        list(pool.map(lambda o: [o.step() for _ in range(5)], [shared, shared, own]))
    assert [(e.count, e.steps, e.wraps) for e in report.optimizers] == [(2, 15, [])]
    assert all(0 < entry.share <= 1 for entry in report.optimizers)


def test_wrappers_and_closures_are_not_counted_twice(clock):
    def closure():
        clock.now += 5
        return "loss"

    optimizer = Slow(clock, 1, inner=Slow(clock, 2))
    with co.profile(compare=False) as report:
        assert [optimizer.step(closure) for _ in range(3)] == ["loss"] * 3
    inner, outer = report.optimizers
    assert (inner.step_seconds, outer.step_seconds, outer.iteration_seconds) == (2, 1, 8)
    assert outer.wraps == [inner.name]


def test_a_subclass_that_calls_its_parents_step_is_one_step(clock):
    class Child(Slow):
        def step(self):
            super().step()
            clock.now += 2

    Slow(clock, 0)  # torch hooks a class's step when it is first instantiated
    with co.profile(compare=False) as report:
        Child(clock, 1).step()
    (entry,) = report.optimizers
    assert (entry.steps, entry.step_seconds, entry.share, entry.wraps) == (1, 3, None, [])


def test_a_step_that_raises_does_not_confuse_later_ones(clock):
    with co.profile(compare=False) as report:
        optimizer = Slow(clock, 1, inner=Slow(clock, 2))
        for _ in range(2):
            with pytest.raises(ZeroDivisionError):
                optimizer.step(lambda: 1 / 0)
            clock.now += 10
            optimizer.step()
    assert [(e.steps, e.step_seconds) for e in report.optimizers] == [(2, 2), (2, 1)]


def test_the_step_limit_lets_a_wrapper_finish_and_leaves_no_hooks(clock):
    original = torch.optim.Optimizer.__init__
    optimizer = Slow(clock, 1, inner=Slow(clock, 2))
    with co.profile(steps=2, compare=False) as report:
        while True:
            optimizer.step()
    assert [entry.steps for entry in report.optimizers] == [2, 2]
    optimizer.step()
    assert torch.optim.Optimizer.__init__ is original


@pytest.mark.slow
def test_recompiles_are_counted_in_the_step_but_not_in_its_closure(clock):
    class Recompiling(Slow):
        def step(self, closure):
            update(closure())

    update = torch.compile(lambda x: x * 2, backend="eager", dynamic=False)
    forward = torch.compile(lambda x: x + 1, backend="eager", dynamic=False)
    with co.profile(compare=False) as report:
        optimizer = Recompiling(clock, 0)
        for size in (2, 3, 3, 4):
            optimizer.step(lambda size=size: forward(torch.ones(size)))
    assert report.optimizers[0].recompiles == 2


@pytest.mark.slow
def test_a_compiled_torch_step_is_seen():
    model = nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    step = torch.compile(lambda: optimizer.step(), backend="eager")
    model(torch.ones(4)).sum().backward()
    with co.profile(compare=False) as report:
        for _ in range(3):
            step()
    assert [(entry.steps, entry.recompiles) for entry in report.optimizers] == [(3, 0)]


def test_profiling_changes_only_the_rounding():
    def outcome(model, optimizer):
        grads = [param.grad for param in model.parameters()]
        return model.state_dict(), grads, optimizer.state_dict()["state"], torch.rand(3)

    model = nn.Linear(4, 2)
    twin = copy.deepcopy(model)
    optimizer, twin_optimizer = (torch.optim.Adam(m.parameters()) for m in (model, twin))
    torch.manual_seed(0)
    train(twin, twin_optimizer, 20)
    variables = dict(os.environ)
    expected = outcome(twin, twin_optimizer)
    torch.manual_seed(0)
    with co.profile() as report:
        train(model, optimizer, 20)
        assert os.environ == variables  # which would switch the script's children
    assert report.speed_up is not None
    torch.testing.assert_close(outcome(model, optimizer), expected)


@pytest.mark.slow
def test_a_dropped_optimizer_is_freed_and_still_compared():
    with co.profile() as report:
        model = nn.Linear(4, 2)
        train(model, torch.optim.SGD(model.parameters(), momentum=0.9))
        weight = weakref.ref(model.weight)
        del model
        gc.collect()
        assert weight() is None
    assert report.optimizers[0].same_step


@pytest.mark.parametrize("cls", EQUIVALENTS, ids=lambda cls: cls.__name__)
def test_every_class_that_convert_takes_is_compared(cls, device):
    is_sparse = cls is torch.optim.SparseAdam
    tables = [nn.Embedding(5, 4, sparse=is_sparse, device=device) for _ in range(2)]
    groups = [{"params": [(f"t{i}", t.weight)], "lr": 0.1 + i} for i, t in enumerate(tables)]
    with co.profile() as report:
        optimizer = cls(groups, lr=0.1)
        torch.optim.lr_scheduler.StepLR(optimizer, 1)
        for _ in range(12):
            optimizer.zero_grad()
            rows = torch.tensor([1, 3], device=device)
            sum(table(rows).sin().sum() for table in tables).backward()
            optimizer.step()
    (entry,) = report.optimizers
    assert (entry.not_switched, entry.same_step) == (None, True)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (co.Lion, "one of ours already"),
        (type("Mine", (torch.optim.SGD,), {"step": lambda self: None}), "never calls torch's step"),
        (lambda params: torch.optim.SGD([*params] * 2), "listed twice"),
    ],
)
@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_what_is_not_switched_comes_with_its_reason(make, reason, capsys):
    model = nn.Linear(4, 2)
    with co.profile() as report:
        train(model, make(model.parameters()), 6)
    assert reason in str(report)
    assert capsys.readouterr().err == ""


def test_what_the_script_switches_itself_stays_switched():
    model = nn.Linear(4, 2)
    with co.enable(state_bits=16), co.profile() as report:
        train(model, optimizer := torch.optim.AdamW(model.parameters()), 6)
    assert pinned_delegate(optimizer) is not None and report.optimizers[0].steps == 6


def test_bad_arguments_are_refused_before_the_block_runs(tmp_path):
    with pytest.raises(ValueError, match="steps"), co.profile(steps=0):
        pytest.fail("the block ran")
    with pytest.raises(FileNotFoundError, match="trace"), co.profile(trace=tmp_path / "a/b.json"):
        pytest.fail("the block ran")


def test_an_optimizer_converted_in_mid_run_gets_a_second_entry():
    model = nn.Linear(4, 2)
    with co.profile(compare=False) as report:
        optimizer = torch.optim.AdamW(model.parameters())
        train(model, optimizer, steps=2)
        train(model, co.convert(optimizer), steps=3)
    steps = [(entry.name, entry.steps) for entry in report.optimizers]
    assert steps == [("torch.optim.AdamW", 2), ("compiled_optim.AdamW", 3)]


SHAPES = [(128, 64), (128, 64), (5000,), (8, 8)]


def muon_and_adamw(params, **extras):
    return co.Muon([{"params": params[:1]}, {"params": params[1:], "use_muon": False}], **extras)


def stepped(make, shapes=SHAPES):
    params = [nn.Parameter(torch.ones(shape)) for shape in shapes]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = make(params)
    optimizer.step()
    return optimizer


@pytest.mark.parametrize(
    ("theirs", "ours", "widths"),
    [
        (torch.optim.AdamW, co.AdamW, [16, 8]),
        (partial(torch.optim.SGD, momentum=0.9), partial(co.SGD, momentum=0.9), [16, 8]),
        (co.Lion, co.Lion, [16, 8]),
        (partial(co.AdamW, ema_decay=0.9), partial(co.AdamW, ema_decay=0.9), [16, 8]),
        (partial(co.AdamW, state_bits=16), co.AdamW, [8]),
        (torch.optim.SGD, co.SGD, []),
        (torch.optim.ASGD, co.ASGD, []),  # its average is a weight
        (muon_and_adamw, muon_and_adamw, [16, 8]),
    ],
)
def test_narrower_state_is_what_ours_then_keeps(theirs, ours, widths):
    with co.profile() as report:
        stepped(theirs)
    (entry,) = report.optimizers
    real = {bits: state_bytes(stepped(partial(ours, state_bits=bits))) for bits in widths}
    assert entry.narrower_state_bytes == pytest.approx(real, abs=100)
    assert ("with state_bits=8" in str(report)) == bool(widths)


def test_small_tensors_are_promised_no_saving():
    with co.profile() as report:
        stepped(torch.optim.AdamW, [(15, 17)] * 4)
    assert report.optimizers[0].narrower_state_bytes == {}
