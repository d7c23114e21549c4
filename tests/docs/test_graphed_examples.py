"""The examples of `graphed`, beside the same scripts without it."""

import runpy
from pathlib import Path

import pytest

from tests.support import assert_identical

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"


@pytest.fixture
def run(device, monkeypatch, counts):
    monkeypatch.setenv("COMPILED_OPTIM_COMPILE", "0")

    def run(name, **options):
        main = runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"]
        result = main(device, **options)
        assert counts["captures"] == 1 and counts["replays"] > 30
        assert_identical(result, main(device, graphed=False, **options))
        return result

    return run


def test_ppo_balances_the_pole_with_act_and_the_update_compiled(device, counts):
    assert runpy.run_path(str(EXAMPLES / "ppo.py"))["main"](device)[0] == 500
    assert counts["captures"] == 2 and counts["replays"] > 100


def test_sac_fits_its_critics(run):
    (first, _), *_, (last, _) = run("sac", steps=300)
    assert last < first / 2


def test_the_gan_finds_the_circle(run):
    assert (run("gan", steps=300).norm(dim=1) - 2).abs().mean() < 0.5
