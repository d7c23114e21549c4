"""perf/convergence, on a task small enough to run in a moment."""

import json
from dataclasses import replace

import pytest
import torch

from compiled_optim.tool.demo.model import Transformer
from compiled_optim.tool.demo.text import python_documentation, tokenize
from perf.convergence import race, record
from perf.convergence.__main__ import main
from perf.convergence.tasks import OPTIONS, TASKS, Run, Schedule, split

pytestmark = pytest.mark.usefixtures("eager")


@pytest.fixture
def task(monkeypatch):
    tiny = replace(
        TASKS["scratch"],
        model=lambda: Transformer(width=64, layers=1),
        tokens=lambda: tokenize(python_documentation()[:9000]),
        held_out=8,
        schedules=dict.fromkeys(OPTIONS, Schedule(4, 1e-2)),
    )
    monkeypatch.setitem(TASKS, "scratch", tiny)
    return tiny


@pytest.mark.slow
def test_parts_share_the_runs_and_none_is_made_twice(task, tmp_path, capsys):
    def made(part):
        assert main(["--tasks=scratch", "--seeds=1", f"--part={part}", f"--out={tmp_path}"]) == 0
        return capsys.readouterr().out.count(" bits: loss ")

    assert [made(part) for part in ("1/2", "2/2", "1/1")] == [3, 3, 0]
    results = record.load(tmp_path)
    for optimizer in OPTIONS:
        full, half, quarter = (results[Run("scratch", optimizer, 1, bits)] for bits in (32, 16, 8))
        assert full["state_bytes"] > half["state_bytes"] > quarter["state_bytes"]
        assert max(run["loss"] for run in (full, half, quarter)) < full["first_loss"] - 0.3


def test_no_held_out_token_is_trained_on(task):
    training, held_out = split(replace(task, tokens=lambda: torch.arange(2000)))
    assert len(held_out) == 8 and not torch.isin(held_out, training).any()


def save(folder, seed, bits, loss):
    result = {"first_loss": 5.0, "loss": loss, "state_bytes": 250 * bits, "weights": 1000}
    record.save(folder, Run("scratch", "AdamW", seed, bits), result)


def test_each_seed_is_held_to_its_own_float32_run(task, tmp_path):
    losses = {(0, 32): 2.0, (1, 32): 2.0, (0, 16): 2.01, (2, 16): 9.0, (0, 8): 2.04, (1, 8): 1.98}
    for (seed, bits), loss in losses.items():
        save(tmp_path, seed, bits, loss)
    page = (tmp_path / "convergence.md").read_text(encoding="utf-8")
    assert "| 16 | 1 | 5.0000 | 2.0100 | +0.50% | +0.50% | yes | 4.0 kB | 4.00 |" in page
    assert "| 8 | 2 | 5.0000 | 2.0100 | +0.50% | +2.00% | no | 2.0 kB | 2.00 |" in page


def test_runs_with_other_settings_are_not_mixed_in(task, tmp_path, monkeypatch):
    save(tmp_path, 0, 32, 2.0)
    monkeypatch.setitem(TASKS, "scratch", replace(task, batch=2))
    save(tmp_path, 0, 8, 2.0)
    assert [run["bits"] for run in json.loads((tmp_path / "convergence.json").read_text())] == [8]


@pytest.mark.slow
def test_the_race_gives_each_optimizers_first_evaluation_at_the_goal(task, tmp_path, monkeypatch):
    for name, value in dict(RATES=(1e-9, 1e-2), STEPS=4, WARMUP=1, EVALUATE_EVERY=2).items():
        monkeypatch.setattr(race, name, value)
    runners = {"AdamW": race.RUNNERS["AdamW"], "twin": race.RUNNERS["AdamW"]}
    monkeypatch.setattr(race, "RUNNERS", runners | {"SOAP": ("SOAP", {"eps": 1e9})})
    assert main(["--race", f"--out={tmp_path}"]) == 0
    page = (tmp_path / "race.md").read_text(encoding="utf-8")
    assert "| AdamW | 0.01 | 4 |" in page and "| twin | 0.01 | 4 |" in page
    assert page.count("not reached") == 1
