from typing import NamedTuple

import pytest

from compiled_optim.cli import main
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
def launched(monkeypatch):
    """The name of the optimizer behind each step of this test that ran Inductor's kernels."""
    names, step = [], Engine.step

    def noting(engine, job):
        before = engine.launches
        step(engine, job)
        names.extend([engine.recipe.name] * (engine.launches > before))

    monkeypatch.setattr(Engine, "step", noting)
    return names
