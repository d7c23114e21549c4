import copy
import gc
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import compiled_optim as co
from compiled_optim.profiler import recorder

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


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "Adagrad"])
def test_torchs_classes_have_exact_equivalents(name, device):
    def make(params):
        weight, bias = params
        groups = [{"params": [("weight", weight)]}, {"params": [("bias", bias)], "lr": 0.5}]
        optimizer = getattr(torch.optim, name)(groups, lr=torch.tensor(0.1), foreach=False)
        torch.optim.lr_scheduler.StepLR(optimizer, 1)
        return optimizer

    comparison = profiled(make, device).comparison
    assert (comparison.equivalent, comparison.same_numbers) == (f"compiled_optim.{name}", True)
    assert comparison.replacement == "optimizer = compiled_optim.convert(optimizer)"


def test_a_namesake_is_compared_with_a_caveat():
    comparison = profiled(Lamb).comparison
    assert comparison.replacement == "compiled_optim.Lamb(params, lr=0.5, eps=1e-06)"
    assert not comparison.same_numbers


class Tweaked(torch.optim.AdamW):
    def step(self):
        return super().step()


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (torch.optim.RMSprop, "no equivalent"),
        (Tweaked, "no equivalent"),
        (co.Lamb, "already one of ours"),
        (lambda params: Lamb(params, lr=-1.0), "No estimate for compiled_optim.Lamb"),
    ],
)
def test_no_comparison_comes_with_its_reason(make, reason):
    entry = profiled(make)
    assert (entry.steps, entry.comparison) == (3, None)
    assert reason in entry.advice()[0]


def test_sparse_gradients_get_no_estimate():
    table = nn.Embedding(10, 4, sparse=True)
    with co.profile() as report:
        table(torch.tensor([1])).sum().backward()
        torch.optim.SGD(table.parameters()).step()
    assert "sparse gradients" in str(report)


def test_a_comparison_too_large_for_memory_is_refused_before_allocating():
    huge = nn.Parameter(torch.ones(1).expand(1 << 40))

    class AdamW(Lamb):
        def step(self):
            return None

    with co.profile() as report:
        AdamW([huge]).step()
    assert "memory" in report.optimizers[0].no_comparison


def test_advice_gives_the_gain_and_the_line_or_says_there_is_none():
    entry = profiled(lambda params: torch.optim.SGD(params, lr=0.1))
    entry.iteration_seconds = 0.010
    entry.comparison = replace(
        entry.comparison, speedup=2.0, saved_seconds=0.002, first_step_seconds=1.0
    )
    advice = "\n".join(entry.advice())
    assert "2.000 ms a step, 20.0% of the iteration" in advice
    assert "earned back by step 500" in advice
    assert "+ entry = profiled(lambda params: compiled_optim.SGD(params, lr=0.1))" in advice
    entry.comparison = replace(entry.comparison, speedup=0.9)
    assert entry.advice()[0].startswith("No gain")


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
