"""Whole updates under `graphed(compile=True)`, beside the plain loop and the other compilers."""

import os
import runpy
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path

import torch

import compiled_optim as co
from compiled_optim.tool.bench.timing import Contender, Timing, measure, synchronize
from perf import learners
from perf.case import Case, Row, Suite, speedup, timed_row
from perf.isolated import in_process

TARGETS = {"ppo-64": (6.6, 5.0), "sac-64": (2.5,), "sac-256": (1.4,)}
# The calls in one sample. For the small updates, that is the time from one audit to the next.
CALLS = {"ppo-64": 1000, "sac-64": 1000, "sac-256": 100, "transformer": 8}
PLAIN, COMPILED_LOSS = "torch's Adam", "torch.compile of the loss and fused Adam"


def _same(function: Callable) -> Callable:
    return function


def _looping(update: Callable, batches: list, calls: int, finish: Callable = _same) -> Contender:
    def run() -> None:
        for batch in islice(cycle(batches), calls):
            result = update(*batch)
        finish(result)

    return Contender(run)


def _learner(case: Case, adam: Callable, compile_loss: Callable = _same) -> tuple[Callable, list]:
    torch.manual_seed(0)
    update, draw = learners.LEARNERS[case.set](case.device, adam, compile_loss)
    return update, [draw() for _ in range(16)]


def _jax_contender(batches: list, calls: int) -> Contender:
    import jax

    from perf import jax_ppo

    arrays = [[jax.numpy.asarray(tensor.numpy()) for tensor in batch] for batch in batches]
    return _looping(jax_ppo.ppo(64), arrays, calls, jax.block_until_ready)


def whole_update(case: Case) -> Iterator[Row]:
    calls = 6 if case.rehearsal else CALLS[case.set]
    fused_adam = partial(torch.optim.Adam, fused=True)
    update, batches = _learner(case, co.Adam)
    contenders = {
        "ours": _looping(graphed := co.graphed(update, compile=True, strict=True), batches, calls),
        PLAIN: _looping(*_learner(case, torch.optim.Adam), calls),
        "our Adam alone": _looping(*_learner(case, co.Adam), calls),
        COMPILED_LOSS: _looping(*_learner(case, fused_adam, torch.compile), calls),
    }
    if case.device.type == "cuda":
        update, batches = _learner(case, co.Adam)
        contenders["graphed without compile"] = _looping(co.graphed(update), batches, calls)
    elif case.set == "ppo-64" and find_spec("optax"):
        contenders["JAX with optax"] = _jax_contender(batches, calls)
    timings = case.measure(contenders)
    assert graphed.replays
    timings = {n: Timing(tuple(x / calls for x in each.samples)) for n, each in timings.items()}

    against, targets = f"the plain loop with {PLAIN}", case.on_cpu(*TARGETS.get(case.set, ()))
    yield speedup(against, timings, [PLAIN], targets=targets, charted=True)
    for name in sorted(timings.keys() - {"ours", PLAIN}):
        row = speedup(against, timings, [PLAIN], name)
        yield replace(row, measure=f"{name}: its {row.measure}")
    if case.set == "transformer":
        yield speedup("our Adam alone", timings, ["our Adam alone"], targets=case.on_cpu(1.0))


def seconds_to_full_speed(case: Case, repeats: int) -> float:
    """From the first call to the end of the first replay, for `repeats` unlike updates in one."""
    torch.manual_seed(0)
    parts = [learners.ppo(case.device, co.Adam, _same, 64, 64 + n) for n in range(repeats)]
    batch = parts[0][1]()
    for update, _ in parts:
        update(*batch)  # the optimizers' own kernels are not what is measured
    update = co.graphed(lambda *batch: [each(*batch) for each, _ in parts], compile=True)
    start = time.perf_counter()
    while not update.replays:
        update(*batch)
    synchronize(case.device)
    return time.perf_counter() - start


def building(case: Case) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        env = {"COMPILED_OPTIM_CACHE_DIR": folder}
        cold, warm, tenfold = (
            in_process(seconds_to_full_speed, case, n, env=env) for n in (1, 1, 10)
        )
    yield Row("seconds to the first replay, with an empty store", cold, "s", (60,), at_most=True)
    yield Row("the same in a later process", warm, "s", (1,), at_most=True)
    what, detail = "time to build ten such updates in one, over one's", f"{tenfold:.0f} s"
    yield Row(what, tenfold / cold, "x", (10,), at_most=True, detail=detail)


def ppo_example(case: Case) -> Iterator[Row]:
    example = runpy.run_path(os.fspath(Path(__file__).parents[2] / "docs/examples/ppo.py"))

    def contender(adam: Callable, wrap: Callable) -> Contender:
        torch.manual_seed(0)
        training = example["train"](case.device, adam, wrap, rollouts=10**6)
        return Contender(partial(next, training))

    contenders = {
        "ours": contender(co.Adam, partial(co.graphed, compile=True, strict=True)),
        PLAIN: contender(torch.optim.Adam, _same),
    }
    # The first rollouts of either hold the one-off costs, and the later ones the audits.
    timings = measure(contenders, case.device, seconds=4 * case.seconds, warmup=2)
    means = {name: sum(each.samples) / len(each.samples) for name, each in timings.items()}
    what = "mean time to collect and train on a rollout, over that of the plain program"
    ratio, targets = means["ours"] / means[PLAIN], case.on_cpu(0.5)
    yield timed_row(what, ratio, "x", timings, targets=targets, at_most=True)


WHOLE_UPDATES = Suite(
    "Whole updates under graphed(compile=True), with every copy, check and audit",
    whole_update,
    rules=("Adam",),
    sets=tuple(learners.LEARNERS),
)
BUILDING = Suite(
    "The wait for a compiled update", building, ("Adam",), ("ppo-64",), rehearsed=False
)
PPO_EXAMPLE = Suite(
    "The PPO example, with `act` and the update compiled", ppo_example, ("Adam",), ("ppo",)
)
