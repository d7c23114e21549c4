"""Each suggestion is applied to its script, which then runs and gives the same weights."""

import json
import runpy
from pathlib import Path

import pytest
import torch

import compiled_optim as co
from compiled_optim.optimizers.convert import EQUIVALENTS
from tests.frameworks.common import one_worker

pytestmark = pytest.mark.usefixtures("eager", "step_costs")

SCRIPT = '''\
"""Trains."""
from __future__ import annotations
import functools, torch
torch.manual_seed(0)
model = torch.nn.Embedding(4, 3, sparse={sparse})
params, name = list(model.parameters()), "AdamW"
{building}
for _ in range(3):
    optimizer.zero_grad()
    model(torch.tensor([0, 2])).square().sum().backward()
    optimizer.step()
'''

CALLS = {
    "literal": "optimizer = torch.optim.AdamW(params, 0.1, betas=(0.5, 0.9))",
    "imported": "from torch.optim import AdamW as A\noptimizer = A(params, lr=0.1,)",
    "getattr": "optimizer = getattr(torch.optim, name)(params, lr=0.1)",
    "table": "optimizer = {'AdamW': torch.optim.AdamW}[name](params, lr=0.1)",
    "partial": "make = functools.partial(torch.optim.AdamW, lr=0.1)\noptimizer = make(params)",
    "several lines": "optimizer = torch.optim.AdamW(\n    params,  # all\n    lr=0.1,\n)",
    "other form": "optimizer = torch.optim.AdamW(params, lr=0.1, foreach=True)",
    "unpacked": "more = dict(fused=False)\noptimizer = torch.optim.AdamW(params, **more)",
    "not ascii": "η = 'é'; optimizer = torch.optim.AdamW(params, lr=len(η) / 10); z = 1",
    "returned": "def make(cls):\n    return cls(params)\noptimizer = make(torch.optim.AdamW)",
    "nested": "optimizer = torch.optim.lr_scheduler.StepLR(torch.optim.AdamW(params), 9).optimizer",
    "imported late": "optimizer = torch.optim.AdamW(params)\nimport compiled_optim",
    "imported by another name": "import compiled_optim as c\noptimizer = torch.optim.AdamW(params)",
}


@pytest.fixture
def suggest(cli, tmp_path, monkeypatch):
    """Profiles a source. Returns its first optimizer's comparison, and the printed report."""
    monkeypatch.chdir(tmp_path)

    def run(source):
        Path("job.py").write_text(source, "utf-8")
        code, out, err = cli("profile", "--json", "report.json", "job.py")
        assert code == 0, err
        entry = json.loads(Path("report.json").read_text())["optimizers"][0]
        assert entry["no_comparison"] is None
        return entry["comparison"], out

    return run


def script(building, sparse=False):
    return SCRIPT.format(building=building, sparse=sparse)


def run_changed(change):
    """The changed script's globals."""
    assert change["edits"], change["instruction"]
    lines = Path(change["path"]).read_text("utf-8").split("\n")
    for edit in reversed(change["edits"]):
        place = slice(edit["line"] - 1, edit["line"] - 1 + len(edit["old"]))
        assert lines[place] == edit["old"]
        lines[place] = edit["new"]
    Path("changed.py").write_text("\n".join(lines), "utf-8")
    return runpy.run_path("changed.py")


def optimizer_after(change):
    changed, original = run_changed(change), runpy.run_path("job.py")
    torch.testing.assert_close(changed["model"].state_dict(), original["model"].state_dict())
    return changed["optimizer"]


@pytest.mark.parametrize("building", CALLS.values(), ids=CALLS)
def test_both_changes_run_however_the_call_is_written(suggest, building):
    comparison, out = suggest(script(building))
    assert type(optimizer_after(comparison["change"])) is co.AdamW
    fused = optimizer_after(comparison["fastest_torch"]["change"])
    assert (type(fused), fused.param_groups[0]["fused"]) == (torch.optim.AdamW, True)
    assert all(f"+ {line}\n" in out for e in comparison["change"]["edits"] for line in e["new"])


@pytest.mark.parametrize("cls", EQUIVALENTS, ids=lambda cls: cls.__name__)
def test_the_changes_run_for_every_class(suggest, cls):
    building = f"optimizer = torch.optim.{cls.__name__}(params, 0.01)"
    comparison, _ = suggest(script(building, sparse=cls is torch.optim.SparseAdam))
    assert type(run_changed(comparison["change"])["optimizer"]) is EQUIVALENTS[cls]
    if form := comparison["fastest_torch"]:
        assert type(optimizer_after(form["change"])) is cls


def test_a_subclass_keeps_its_constructor(suggest):
    building = """\
class Mine(torch.optim.AdamW):
    def __init__(self, model):
        super().__init__(model.parameters(), lr=0.1)
optimizer = Mine(model)"""
    comparison, _ = suggest(script(building))
    assert type(optimizer_after(comparison["change"])) is co.AdamW
    assert comparison["fastest_torch"]["change"]["edits"] == []


NAMESAKE = """\
class {name}(torch.optim.Optimizer):
    def __init__(self, params, lr=0.5, weight_decay=0.25, their_own=True):
        super().__init__(params, dict(lr=lr, weight_decay=weight_decay))
    def step(self): pass
    def restart(self): pass
rate = 0.125
optimizer = {name}(params, rate, their_own=False)"""


@pytest.mark.parametrize(("name", "ours"), [("FusedLamb", co.Lamb), ("Lars", co.SGDLARS)])
def test_another_packages_class_keeps_its_arguments_and_defaults(suggest, name, ours):
    comparison, _ = suggest(script(NAMESAKE.format(name=name)))
    assert comparison["replacement"].endswith("(params, lr=rate, weight_decay=0.25)")
    assert type(run_changed(comparison["change"])["optimizer"]) is ours


def test_a_class_is_not_replaced_where_the_script_uses_what_ours_lacks(suggest):
    comparison, _ = suggest(script(NAMESAKE.format(name="Lamb") + "\noptimizer.restart()"))
    assert comparison["change"]["edits"] == []
    assert "ours has no restart" in comparison["replacement"]


@pytest.mark.parametrize(
    "building",
    [
        "(optimizer,) = map(torch.optim.AdamW, [params])",
        "optimizer = list(map(torch.optim.AdamW, [params]))[0]",
        "optimizer = eval('torch.optim.AdamW(params)')",
        "import operator\noptimizer = operator.methodcaller('AdamW', params)(torch.optim)",
        "optimizer, _ = [cls(params) for cls in (torch.optim.AdamW, torch.optim.LBFGS)]",
    ],
)
def test_no_edit_is_offered_that_might_not_run(suggest, building):
    comparison, out = suggest(script(building))
    assert comparison["change"]["edits"] == comparison["fastest_torch"]["change"]["edits"] == []
    assert "Pass it to compiled_optim.convert" in comparison["replacement"]
    assert comparison["replacement"] in out


TRAINER = """\
import torch
from transformers import Trainer, TrainingArguments

class Model(torch.nn.Linear):
    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}

def main():
    torch.manual_seed(0)
    model, data = Model(4, 2), [{"x": x} for x in torch.randn(8, 4)]
    options = dict(max_steps=3, learning_rate=0.1, adam_beta1=0.5, weight_decay=0.1, use_cpu=True)
    arguments = TrainingArguments("out", report_to="none", save_strategy="no", **options)
    trainer = Trainer(model, arguments, train_dataset=data)
    result = trainer.train()
    return model, trainer.optimizer.optimizer

model, optimizer = main()
"""


@one_worker
def test_trainers_optimizer_is_converted_with_its_own_settings(suggest):
    from accelerate.state import AcceleratorState, GradientState

    try:
        comparison, _ = suggest(TRAINER)
        assert type(optimizer_after(comparison["change"])) is co.AdamW
        assert comparison["fastest_torch"]["change"]["edits"] == []
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
