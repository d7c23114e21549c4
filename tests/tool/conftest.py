import sys
from types import SimpleNamespace
from typing import NamedTuple

import pytest

from compiled_optim.engine.engine import Engine
from compiled_optim.integrations.switch.switched import Switch
from compiled_optim.tool.cli import main
from compiled_optim.tool.profiler import monitor


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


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
def clock(monkeypatch):
    """Replaces the profiler's clock with one that moves only on `clock.now += seconds`."""
    fake = SimpleNamespace(now=0.0, perf_counter=lambda: fake.now)
    monkeypatch.setattr(monitor, "time", fake)
    return fake


@pytest.fixture
def step_costs(clock, monkeypatch):
    """The seconds on that clock of our step, of Adam's plain and fused ones, and of building."""
    costs = dict(ours=1.0, fused=3.0, plain=4.0, building=0.0)
    adam = sys.modules["torch.optim.adam"]

    def charging(function, cost):
        def charged(*args, **kwargs):
            clock.now += cost(*args, **kwargs)
            return function(*args, **kwargs)

        return charged

    def ours(switch):
        return costs["ours"] + costs["building"] * (not switch.own_steps)

    def torchs(*args, fused, **kwargs):
        return costs["fused" if fused else "plain"]

    monkeypatch.setattr(Switch, "step", charging(Switch.step, ours))
    monkeypatch.setattr(adam, "adam", charging(adam.adam, torchs))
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
