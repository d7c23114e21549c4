import copy
import gc
import inspect
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import compiled_optim as co
from compiled_optim.optimizers.convert import EQUIVALENTS
from compiled_optim.profiler import Report, recorder, scratch
from compiled_optim.profiler.snapshot import state_bytes
from tests.frameworks.common import one_worker

pytestmark = pytest.mark.usefixtures("eager")


@pytest.fixture
def clock(monkeypatch):
    """Replaces the profiler's clock with one that moves only on `clock.now += seconds`."""
    fake = SimpleNamespace(now=0.0, perf_counter=lambda: fake.now)
    monkeypatch.setattr(recorder, "time", fake)
    return fake


class Slow(torch.optim.Optimizer):
    """Each step costs `seconds` on the fake clock, and may call an inner optimizer."""

    def __init__(self, clock, seconds, inner=None):
        super().__init__([nn.Parameter(torch.ones(3))], {})
        self.clock, self.seconds, self.inner = clock, seconds, inner

    def step(self, closure=None):
        self.clock.now += self.seconds
        if self.inner:
            return self.inner.step(closure=closure and (lambda: closure()))
        return closure and closure()


class Lamb(torch.optim.Optimizer):
    """Stands for a third party's optimizer that has the name of one of ours."""

    def __init__(self, params, lr=0.5):
        super().__init__(params, {"lr": lr, "eps": 1e-6, "their_own_option": True})

    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                param.data -= group["lr"] * param.grad.sign()


def train(model, optimizer, steps=3):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(4, device=model.weight.device)).square().sum().backward()
        optimizer.step()


def profiled(make_optimizer, device="cpu"):
    with co.profile() as report:
        model = nn.Linear(4, 2, device=device)
        train(model, make_optimizer(model.parameters()))
    (entry,) = report.optimizers
    return entry


def test_several_optimizers_get_their_own_share(clock):
    with co.profile(compare=False) as report:
        first, second = Slow(clock, 1), Slow(clock, 3)
        for _ in range(3):
            clock.now += 6
            first.step()
            second.step()
    figures = [(e.steps, e.step_seconds, e.iteration_seconds, e.share) for e in report.optimizers]
    assert figures == [(3, 1, 10, 0.1), (3, 3, 10, 0.3)]


def test_work_that_comes_now_and_then_counts_in_the_share_and_the_gain(clock, step_costs):
    step_costs.update(ours=1, plain=4, foreach=4, fused=4)
    weight = nn.Parameter(torch.ones(3))
    weight.grad = torch.ones(3)
    optimizer = torch.optim.SGD([weight])
    optimizer.register_step_pre_hook(lambda *_: setattr(clock, "now", clock.now + 1))
    with co.profile() as report:
        optimizer.step()
        for _ in range(2):
            clock.now += 60  # a rollout
            for _ in range(10):
                clock.now += 3
                optimizer.step()
    (entry,) = report.optimizers
    assert (entry.step_seconds, entry.iteration_seconds, entry.share) == (1, 10, 0.1)
    assert (entry.total_seconds, report.seconds) == (21, 201)
    assert "750.000 ms a step, 7.5% of the training time" in str(report)


def test_steps_that_overlap_in_threads_are_each_counted_once():
    all_inside = threading.Barrier(3, timeout=30)

    class Waiting(Slow):
        def step(self):
            all_inside.wait()

    with co.profile(compare=False) as report, ThreadPoolExecutor(3) as pool:
        shared, own = Waiting(None, 0), Waiting(None, 0)
        list(pool.map(lambda o: [o.step() for _ in range(5)], [shared, shared, own]))
    assert sorted((e.steps, e.wraps) for e in report.optimizers) == [(5, []), (10, [])]
    assert all(0 < entry.share <= 1 for entry in report.optimizers)


def test_wrappers_and_closures_are_not_counted_twice(clock):
    def closure():
        clock.now += 5
        return "loss"

    optimizer = Slow(clock, 1, inner=Slow(clock, 2))
    with co.profile() as report:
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


def test_a_compiled_torch_step_is_seen():
    model = nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    step = torch.compile(lambda: optimizer.step(), backend="eager")
    model(torch.ones(4)).sum().backward()
    with co.profile(compare=False) as report:
        for _ in range(3):
            step()
    assert [(entry.steps, entry.recompiles) for entry in report.optimizers] == [(3, 0)]


def test_profiling_changes_no_weight_state_or_random_stream():
    def outcome(model, optimizer):
        grads = [param.grad for param in model.parameters()]
        return model.state_dict(), grads, optimizer.state_dict()["state"], torch.rand(3)

    model = nn.Linear(4, 2)
    twin = copy.deepcopy(model)
    optimizer, twin_optimizer = (torch.optim.Adam(m.parameters()) for m in (model, twin))
    torch.manual_seed(0)
    train(twin, twin_optimizer)
    expected = outcome(twin, twin_optimizer)
    torch.manual_seed(0)
    with co.profile() as report:
        train(model, optimizer)
    assert report.optimizers[0].comparison is not None
    torch.testing.assert_close(outcome(model, optimizer), expected, rtol=0, atol=0)


def test_a_dropped_optimizer_is_freed_and_still_compared():
    with co.profile() as report:
        model = nn.Linear(4, 2)
        train(model, torch.optim.SGD(model.parameters(), momentum=0.9))
        weight = weakref.ref(model.weight)
        del model
        gc.collect()
        assert weight() is None
    assert report.optimizers[0].comparison.equivalent == "compiled_optim.SGD"


@pytest.mark.parametrize("cls", EQUIVALENTS, ids=lambda cls: cls.__name__)
def test_every_class_that_convert_takes_is_compared(cls, device):
    is_sparse = cls is torch.optim.SparseAdam
    tables = [nn.Embedding(5, 4, sparse=is_sparse, device=device) for _ in range(2)]
    groups = [{"params": [(f"t{i}", t.weight)], "lr": 0.1 + i} for i, t in enumerate(tables)]
    with co.profile() as report:
        optimizer = cls(groups, lr=0.1)
        torch.optim.lr_scheduler.StepLR(optimizer, 1)
        sum(table(torch.tensor([1, 3], device=device)).sum() for table in tables).backward()
        optimizer.step()
    (entry,) = report.optimizers
    assert entry.no_comparison is None
    assert entry.comparison.equivalent == f"compiled_optim.{cls.__name__}"
    assert entry.comparison.same_numbers


@pytest.mark.parametrize("cls", EQUIVALENTS, ids=lambda cls: cls.__name__)
def test_renaming_the_class_in_a_call_keeps_its_meaning(cls):
    def described(cls):
        parameters = inspect.signature(cls).parameters.values()
        positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        return positional, {p.name for p in parameters}

    (their_order, their_names), (order, names) = described(cls), described(EQUIVALENTS[cls])
    assert order[: len(their_order)] == their_order
    assert names >= their_names


class FusedLion(torch.optim.Optimizer):
    """Another package's, which is ours unless it is told to be otherwise."""

    def __init__(self, params, lr=0.5, weight_decay=0.25, their_own=True, coupled=False, factor=1):
        super().__init__(params, dict(lr=lr, weight_decay=weight_decay, their_own=their_own))
        self._is_coupled, self._factor = coupled, factor

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            lr, decay = group["lr"] * self._factor, group["weight_decay"]
            for p in group["params"]:
                mean = self.state[p].setdefault("exp_avg", torch.zeros_like(p))
                grad = p.grad + decay * p * self._is_coupled
                p.mul_(1 - lr * decay * (not self._is_coupled))
                p.sub_(lr * mean.lerp(grad, 0.1).sign())
                mean.lerp_(grad, 0.01)


def warming_up(optimizer):
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)
    return optimizer


def test_a_namesake_that_takes_our_steps_is_advised_with_its_own_numbers(step_costs):
    step_costs.update(ours=1e-9)
    advice = "\n".join(profiled(lambda params: warming_up(FusedLion(params, lr=0.125))).advice())
    assert "Build compiled_optim.Lion(params, lr=0.125, weight_decay=0.25) in its place" in advice
    assert "not carried over: their_own" in advice


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (Lamb, "compiled_optim.Lamb takes other steps"),
        (partial(FusedLion, lr=1e-3, factor=49, weight_decay=0), "49 times as large"),
        (partial(FusedLion, lr=1e-5, weight_decay=0.01, coupled=True), "takes other steps"),
        (lambda params: warming_up(FusedLion(params, factor=2)), "takes other steps"),
        (partial(FusedLion, lr=0.0), "did not move"),
    ],
)
def test_no_swap_is_advised_that_gives_other_steps(make, reason):
    entry = profiled(make)
    assert (entry.comparison, entry.recommendation) == (None, None)
    (line,) = entry.advice()
    assert reason in line


@one_worker
def test_the_adafactor_of_transformers_is_not_ours():
    from transformers.optimization import Adafactor

    entry = profiled(partial(Adafactor, lr=2e-4, scale_parameter=False, relative_step=False))
    assert "compiled_optim.Adafactor takes other steps" in entry.no_comparison


def test_the_advice_is_a_way_that_switches_the_optimizer(step_costs):
    assert profiled(torch.optim.AdamW).comparison.replacement == "compiled_optim.enable()"
    subclass = type("Mine", (torch.optim.AdamW,), {})
    with co.enable():
        assert "already one of ours" in profiled(torch.optim.AdamW).no_comparison
        comparison = profiled(subclass).comparison
    assert (comparison.replacement, comparison.speedup) == ("compiled_optim.convert(optimizer)", 4)


class Tweaked(torch.optim.AdamW):
    def step(self):
        return super().step()


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (type("Unheard", (Lamb,), {}), "no equivalent"),
        (Tweaked, "whose own step would be lost"),
        (type("Derived", (co.SGD,), {}), "already one of ours"),
        (co.Lamb, "already one of ours"),
        (lambda params: Lamb(params, lr=-1.0), "No estimate for compiled_optim.Lamb"),
    ],
)
def test_no_comparison_comes_with_its_reason(make, reason):
    entry = profiled(make)
    assert (entry.steps, entry.comparison) == (3, None)
    assert reason in entry.advice()[0]


def test_sparse_gradients_are_timed_with_the_rows_that_the_run_had(monkeypatch):
    rows, contender = set(), scratch.Scratch.contender

    def watching(self, optimizer):
        (weight,) = optimizer.param_groups[0]["params"]
        optimizer.register_step_pre_hook(
            lambda *_: rows.add(tuple(weight.grad.coalesce().indices()[0].tolist()))
        )
        return contender(self, optimizer)

    monkeypatch.setattr(scratch.Scratch, "contender", watching)
    table = nn.Embedding(10, 4, sparse=True)
    with co.profile() as report:
        table(torch.tensor([7, 1, 7])).sum().backward()
        torch.optim.SGD(table.parameters()).step()
    assert rows == {(1, 7)}
    assert report.optimizers[0].comparison.fastest_torch.keywords == "foreach=True"


def test_a_comparison_too_large_for_memory_is_refused_before_allocating():
    huge = nn.Parameter(torch.ones(1).expand(1 << 40))

    with co.profile() as report:
        torch.optim.AdamW([huge]).step()
    assert "memory" in report.optimizers[0].no_comparison


@pytest.mark.parametrize(
    ("options", "costs", "recommendation", "keywords"),
    [
        ({}, dict(ours=1, fused=1), "torch", "fused=True"),
        ({}, dict(ours=1, fused=1.05), "torch", "fused=True"),
        ({}, dict(ours=1, fused=3), "ours", "fused=True"),
        ({}, dict(ours=20, foreach=5), "torch", "foreach=True"),
        ({}, dict(ours=11, fused=11), "keep", "fused=True"),
        ({"fused": True}, dict(ours=1, fused=1, foreach=5), "keep", "foreach=True, fused=False"),
        ({"foreach": True}, dict(ours=1, fused=1), "torch", "fused=True, foreach=False"),
        # torch refuses this rate with foreach=True.
        ({"lr": torch.tensor(0.1)}, dict(ours=20, foreach=1), "keep", "fused=True"),
    ],
)
def test_ours_is_recommended_only_if_it_beats_torchs_fastest_form(
    step_costs, options, costs, recommendation, keywords
):
    step_costs.update(dict(plain=11.5, foreach=11.5, fused=11.5) | costs)
    entry = profiled(lambda params: torch.optim.AdamW(params, **options))
    assert entry.recommendation == recommendation
    assert entry.comparison.fastest_torch.keywords == keywords
    opening = {"torch": f"Use torch's own {keywords}", "ours": "Switch to", "keep": "No gain"}
    assert entry.advice()[0].startswith(opening[recommendation])


def test_advice_weighs_the_gain_against_the_iteration_and_the_start_up():
    entry = profiled(lambda params: torch.optim.SGD(params, lr=0.1))
    entry.iteration_seconds, entry.first_step_seconds = 0.010, 0.25
    figures = dict(speedup=2.0, saved_seconds=0.002, first_step_seconds=20.0, startup_seconds=1.25)
    entry.comparison = replace(entry.comparison, fastest_torch=None, built_kernels=True, **figures)
    advice = "\n".join(entry.advice())
    assert "2.000 ms a step, 20.0% of the training time" in advice
    assert "for runs of over 500 steps (this one took 3)" in advice
    assert "1.25 s in each run, earned back in 500 steps" in advice
    assert "builds the kernels, which took 20.00 s here" in advice
    second = replace(
        entry, same_as=0, comparison=replace(entry.comparison, next_start_seconds=0.75)
    )
    ((_, lines),) = Report([entry, second]).advice()
    assert "for runs of over 750 steps (this one took 6)" in lines[0]
    entry.iteration_seconds = 1.0
    assert entry.advice()[0].startswith("No gain")


def test_compiled_start_up_is_timed_anew_though_this_process_has_the_kernels(
    step_costs, launched, monkeypatch
):
    monkeypatch.setenv("COMPILED_OPTIM_COMPILE", "1")
    step_costs.update(ours=1, plain=100, foreach=100, fused=100)
    model = nn.Linear(4, 2)
    train(model, co.AdamW(model.parameters()))
    groups = [{"params": model.parameters(), "the_scripts_own": lambda: None}]
    with co.profile() as report:
        train(model, torch.optim.AdamW(groups), steps=1)
    comparison = report.optimizers[0].comparison
    assert launched == ["AdamW"] * 4
    assert (comparison.compiled, comparison.built_kernels) == (True, False)
    assert f"Start-up: {comparison.startup_seconds:.2f} s in each run" in str(report)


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
def test_narrower_state_is_what_ours_then_keeps(step_costs, theirs, ours, widths):
    with co.profile() as report:
        stepped(theirs)
    (entry,) = report.optimizers
    real = {bits: state_bytes(stepped(partial(ours, state_bits=bits))) for bits in widths}
    assert entry.narrower_state_bytes == pytest.approx(real, abs=100)
    assert ("with state_bits=8" in str(report)) == bool(widths)


def test_state_that_only_a_namesake_keeps_is_no_saving_of_fewer_bits(step_costs):
    class SGD(Lamb):
        def step(self):
            self.state["its own"] = torch.ones(10_000)

    with co.profile() as report:
        stepped(SGD)
    (entry,) = report.optimizers
    assert (entry.state_bytes, entry.narrower_state_bytes) == (40_000, {})


def test_small_tensors_are_promised_no_saving(step_costs):
    with co.profile() as report:
        stepped(torch.optim.AdamW, [(15, 17)] * 4)
    assert report.optimizers[0].narrower_state_bytes == {}
