from typing import NamedTuple

import pytest

from compiled_optim.cli import main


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
