"""The measuring library. Nothing here depends on how fast the machine is."""

import gc
import mmap
from types import SimpleNamespace

import pytest
import torch

import compiled_optim as co
from compiled_optim.tool.bench import memory, timing
from compiled_optim.tool.bench.backward import backward_stepping
from compiled_optim.tool.bench.bandwidth import PROBE_BYTES, Bandwidth
from compiled_optim.tool.bench.compare import earn_back_steps
from compiled_optim.tool.bench.errors import BenchError
from compiled_optim.tool.bench.graphs import replaying
from compiled_optim.tool.bench.rules import RULES
from compiled_optim.tool.bench.shapes import Workload, element_count, parse_shapes, shape_set
from compiled_optim.tool.bench.sparse import sparse_stepping
from compiled_optim.tool.bench.timing import Contender, Timing, measure, stepping, time_once

CPU = torch.device("cpu")


@pytest.fixture
def clock(monkeypatch):
    """A clock that moves only by `clock.taking(seconds)()`."""
    elapsed = []
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: sum(elapsed)))
    return SimpleNamespace(taking=lambda seconds: lambda: elapsed.append(seconds))


@pytest.mark.parametrize(
    ("name", "tensors", "elements"),
    [
        ("small", 1000, 528_000),
        ("resnet50", 161, 25_557_032),
        ("gpt2", 148, 124_439_808),
        ("ppo", 12, 9_220),
        ("nanogpt", 52, 809_856),
    ],
)
def test_shape_sets_have_the_published_sizes(name, tensors, elements):
    specs = shape_set(name)
    assert (len(specs), element_count(specs)) == (tensors, elements)


def test_shapes_are_read_from_text():
    assert [spec.shape for spec in parse_shapes("2*3x4, 5")] == [(3, 4), (3, 4), (5,)]


@pytest.mark.parametrize("text", ["", "3x", "0x4", "-1", "2**3", "9" * 30, "4294967296x4294967296"])
def test_bad_shapes_are_refused(text):
    with pytest.raises(BenchError, match="shape"):
        parse_shapes(text)


def test_contenders_take_turns_in_a_rotating_order():
    calls = []
    contenders = {name: Contender(lambda name=name: calls.append(name)) for name in "abc"}
    timings = measure(contenders, CPU, seconds=0, min_rounds=3, warmup=1)
    assert "".join(calls) == "abc" + "abc" + "bca" + "cab"
    assert [len(found.samples) for found in timings.values()] == [3, 3, 3]


def test_only_the_run_is_timed(clock):
    contender = Contender(clock.taking(2), before=clock.taking(50), after=clock.taking(70))
    assert set(measure({"a": contender}, CPU)["a"].samples) == {2}


@pytest.mark.parametrize(("seconds", "rounds"), [(1, 5), (12, 12), (1000, 20)])
def test_rounds_fill_the_time_within_their_limits(clock, seconds, rounds):
    fractions = []
    contenders = {"a": Contender(clock.taking(1))}
    timings = measure(contenders, CPU, seconds=seconds, max_rounds=20, progress=fractions.append)
    assert len(timings["a"].samples) == rounds
    assert fractions == sorted(fractions) and fractions[-1] == 1


def test_the_collector_is_back_on_after_a_failure():
    with pytest.raises(ZeroDivisionError):
        measure({"a": Contender(lambda: 1 / 0)}, CPU, warmup=0)
    assert gc.isenabled()


def test_an_outlier_moves_neither_median_nor_spread():
    found = Timing((1, 2, 3, 4, 1000))
    assert (found.median, found.spread) == (3, 2)


def test_every_step_gets_new_gradients_even_if_the_last_one_overwrote_them():
    workload = Workload(parse_shapes("4x4,512x512"), CPU)
    params, seen, values = workload.parameters(), [], []

    def step():
        values.append(torch.cat([param.grad.flatten() for param in params]))
        seen.extend(param.grad.zero_() for param in params)

    measure({"a": stepping(step, params, workload)}, CPU, seconds=0)
    assert len({id(gradient) for gradient in seen}) == len(seen) == 14
    assert values[0].any() and torch.equal(values[0], values[-1])
    assert all(param.grad is None for param in params)


def test_a_sparse_gradient_lists_another_tenth_of_the_rows_each_time():
    workload = Workload(parse_shapes("100x4"), CPU)
    params, seen = workload.parameters(), []
    contender = sparse_stepping(lambda: seen.append(params[0].grad), params, workload)
    measure({"a": contender}, CPU, seconds=0, min_rounds=2, warmup=0)
    first, second = (set(gradient.coalesce().indices()[0].tolist()) for gradient in seen)
    assert len(first) == len(second) == 10 and first != second


def test_every_optimizer_can_be_measured():
    classes = {name: cls for name in co.__all__ if isinstance(cls := getattr(co, name), type)}
    optimizers = {name for name, cls in classes.items() if issubclass(cls, torch.optim.Optimizer)}
    assert optimizers - {"RuleOptimizer"} == set(RULES)


def test_contenders_get_equal_weights_of_their_own_with_the_models_strides():
    spec = torch.empty(2, 3, 4, 5, device="meta").to(memory_format=torch.channels_last)
    workload = Workload([spec], CPU)
    (first,), (second,) = workload.parameters(), workload.parameters()
    workload.give_gradients([first])
    assert torch.equal(first, second) and first.data_ptr() != second.data_ptr()
    assert first.stride() == first.grad.stride() == spec.stride()


def test_the_stand_in_backward_copies_no_gradient():
    workload = Workload(parse_shapes("4x4,512x512"), CPU)
    params, sent, received = workload.parameters(), set(), set()
    for param in params:
        param.register_hook(lambda gradient: sent.add(gradient.data_ptr()))
        param.register_post_accumulate_grad_hook(lambda p: received.add(p.grad.data_ptr()))
    time_once(backward_stepping(torch.Tensor.backward, params, workload), CPU)
    assert sent == received and len(sent) == 2


@pytest.mark.parametrize(("rule", "size"), [("AdamW", 28), ("Lamb", 40), ("SGDLARS", 28)])
def test_floor_follows_the_rule_and_the_dtype(rule, size):
    assert RULES[rule].floor_bytes(parse_shapes("10x10")) == 100 * size
    assert RULES[rule].floor_bytes(parse_shapes("10x10", torch.bfloat16)) == 50 * size


def test_adalites_floor_counts_full_state_outside_matrices():
    assert RULES["Adalite"].floor_bytes(parse_shapes("10x10,7")) == 100 * 20 + 7 * 32


def test_bandwidth_is_that_of_the_best_probe(monkeypatch):
    monkeypatch.setitem(PROBE_BYTES, "cpu", 1000)
    bandwidth = Bandwidth(CPU)
    timings = {name: Timing((8.0,)) for name in bandwidth.contenders} | {"copy": Timing((2.0,))}
    assert bandwidth.bytes_per_second(timings) == 1000


@pytest.mark.parametrize(("other", "steps"), [(3.0, 6), (1.0, None), (0.5, None), (None, None)])
def test_steps_to_earn_back_compilation(other, steps):
    assert earn_back_steps(11.0, 1.0, other) == steps


@pytest.mark.slow
@pytest.mark.skipif(not memory.can_track_peak(CPU), reason="needs Linux's /proc")
def test_peak_memory_sees_a_mapping_that_is_gone_and_can_be_reset():
    size = 64 << 20
    baseline = memory.reset_peak(CPU)
    with mmap.mmap(-1, size) as pages:
        pages[:: mmap.PAGESIZE] = bytes(size // mmap.PAGESIZE)
    assert memory.peak_bytes(CPU) - baseline == pytest.approx(size, rel=0.1)
    baseline = memory.reset_peak(CPU)
    assert memory.peak_bytes(CPU) - baseline < size / 10


@pytest.mark.cuda
def test_a_replay_steps_on_refilled_gradients():
    workload = Workload(parse_shapes("8x8"), torch.device("cuda"))
    (param,) = workload.parameters()
    contender = replaying(torch.optim.SGD([param], lr=1.0).step, [param], workload)
    expected = param.detach() - param.grad
    param.grad.zero_()
    assert time_once(contender, workload.device) > 0
    torch.testing.assert_close(param.detach(), expected)
