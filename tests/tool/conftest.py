from typing import NamedTuple

import pytest

import compiled_optim as co
from compiled_optim.bench.timing import Timing, time_once
from compiled_optim.cli import main
from compiled_optim.profiler import advice, measurement
from compiled_optim.profiler.scratch import Scratch
from compiled_optim.runtime import Engine


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def eager(monkeypatch):
    monkeypatch.setenv("COMPILED_OPTIM_COMPILE", "0")


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs `compiled-optim` in this process, with its output piped."""
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)

    def run(*argv):
        try:
            code = main([str(argument) for argument in argv])
        except SystemExit as request:
            code = request.code
        return Outcome(code, *capsys.readouterr())

    return run


@pytest.fixture
def step_costs(monkeypatch):
    """The seconds that the profiler's comparison finds for each kind of step. Each still runs."""
    costs = dict(ours=1.0, fused=2.0, foreach=3.0, plain=4.0)
    kinds, make_contender = {}, Scratch.contender

    def contender(scratch, optimizer):
        made, group = make_contender(scratch, optimizer), optimizer.param_groups[0]
        form = next(filter(group.get, ("fused", "foreach")), "plain")
        kinds[made] = "ours" if isinstance(optimizer, co.RuleOptimizer) else form
        return made

    def measure(contenders, device, **limits):
        for each in contenders.values():
            if kinds[each] != "ours":
                time_once(each, device)
        return {name: Timing((costs[kinds[each]],)) for name, each in contenders.items()}

    monkeypatch.setattr(Scratch, "contender", contender)
    monkeypatch.setattr(measurement, "measure", measure)
    # The step's real share of an iteration is up to the machine's load.
    monkeypatch.setattr(advice, "SMALLEST_GAIN", 0)
    return costs


@pytest.fixture
def launched(monkeypatch):
    """The name of the optimizer behind each step of this test that ran Inductor's kernels."""
    names, step = [], Engine.step

    def noting(engine, inputs):
        before = engine.launches
        step(engine, inputs)
        names.extend([engine.algorithm.name] * (engine.launches > before))

    monkeypatch.setattr(Engine, "step", noting)
    return names
