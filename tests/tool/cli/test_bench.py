"""`compiled-optim bench`, run as a user would on tiny shapes."""

import json
from types import SimpleNamespace

import pytest

from compiled_optim.tool.bench import compare, memory, references
from compiled_optim.tool.bench.bandwidth import PROBE_BYTES
from compiled_optim.tool.bench.rules import RULES

MODELS = """
import torch
from torch import nn

def tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    model[1].bias.requires_grad_(False)
    return model

def reads_values(): return nn.Linear(int(torch.tensor(3).item()), 2)
def huge(): return nn.Linear(10**7, 10**7)
def lazy(): return nn.LazyLinear(3)
def empty(): return nn.ReLU()
def number(): return 3
def broken(): raise KeyError("[/oops]")
"""


@pytest.fixture
def bench(cli, monkeypatch, tmp_path):
    monkeypatch.setitem(PROBE_BYTES, "cpu", 1 << 20)
    # A collection over all that pytest holds takes longer than a whole comparison.
    monkeypatch.setattr(memory, "gc", SimpleNamespace(collect=lambda: None))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bench_models.py").write_text(MODELS)

    def run(line):
        code, out, err = cli(
            "bench", "--device=cpu", "--seconds=0", "--json=out.json", *line.split()
        )
        file = tmp_path / "out.json"
        return code, out, err, json.loads(file.read_text())["comparisons"] if code == 0 else None

    return run


@pytest.mark.slow
def test_all_paths_are_compared_and_written(bench, tmp_path, launched):
    code, out, err, (found,) = bench("--rules sgd --shapes 3*8x8,8 --markdown out.md")
    assert code == 0 and set(launched) == {"SGD"}
    results = {result["path"]: result for result in found["results"]}
    assert list(results) == ["compiled", "eager", "torch", "torch fused"]
    assert (found["tensors"], found["elements"], found["floor_bytes"]) == (4, 200, 4000)
    floor_ms = 1e3 * found["floor_bytes"] / found["bandwidth_bytes_per_second"]
    markdown = (tmp_path / "out.md").read_text(encoding="utf-8")
    for path, result in results.items():
        assert result["floor_share"] == pytest.approx(floor_ms / result["median_ms"])
        assert (result["compile_seconds"] is not None) == (path == "compiled")
        assert f"| {path} |" in markdown and f"\n{path} " in out
    assert "#" * 40 in out and "[1/1] SGD on 3*8x8,8" in err
    assert "\x1b" not in out + err


def test_a_terminal_gets_coloured_bars(bench, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    _, out, _, _ = bench("--rules SGD --shapes 8 --paths torch")
    assert "\x1b[34m█" in out


@pytest.mark.slow
def test_every_rule_can_be_measured(bench):
    code, _, _, found = bench(f"--rules {' '.join(RULES)} --shapes 4x4,4 --paths eager")
    assert code == 0 and [comparison["rule"] for comparison in found] == list(RULES)


def test_a_rule_runs_beside_each_form_of_its_reference(bench):
    _, _, _, found = bench("--rules RAdam Muon SparseAdam --shapes 20x4,4 --paths torch")
    assert [([r["path"] for r in c["results"]], c["tensors"], c["floor_bytes"]) for c in found] == [
        (["torch", "torch foreach"], 2, 84 * 28),
        (["torch"], 1, 80 * 20),
        (["torch"], 1, 8 * 28),
    ]


def test_a_reference_that_is_not_installed_is_left_out(bench, monkeypatch):
    monkeypatch.setitem(references.PACKAGES, "Lion", "absent_lion")
    _, _, _, (found,) = bench("--rules Lion --shapes 4 --paths eager torch")
    assert [result["path"] for result in found["results"]] == ["eager"]
    code, _, err, _ = bench("--rules Lion --shapes 4 --paths torch")
    assert code == 2 and "absent_lion, is not installed" in err


@pytest.mark.parametrize(
    ("model", "elements"),
    [("bench_models.py:tied", 20), ("bench_models:tied", 20), ("bench_models.py:reads_values", 8)],
)
def test_a_users_model_gives_its_trainable_tensors(bench, model, elements):
    code, _, _, (found,) = bench(f"--rules AdamW --paths torch --dtype bfloat16 --model {model}")
    assert code == 0
    assert (found["set"], found["elements"], found["floor_bytes"]) == (
        model,
        elements,
        14 * elements,
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--rules Shampoo", "choose from SGD, Adam, AdamW"),
        ("--sets vit", "choose from small, resnet50, gpt2"),
        ("--paths fast", "choose from compiled, eager, captured, torch"),
        ("--device tpu", "choose from cpu"),
        ("--seconds nan", "--seconds"),
        ("--rules Lamb --paths torch", "Lamb has no torch path"),
        ("--rules Muon --shapes 8,2x2x2", "measured on matrices, and 8,2x2x2 has none"),
        ("--markdown nowhere/out.md", "cannot write nowhere/out.md"),
        ("--shapes 10000000x10000000", "TB of memory"),
        ("--model bench_models.py:huge", "TB of memory"),
        ("--model bench_models.py", "module:callable"),
        ("--model absent.py:f", "no file absent.py"),
        ("--model absent:f", "No module named 'absent'"),
        ("--model bench_models.py:other", "it has tied, reads_values"),
        ("--model bench_models.py:lazy", "lazy parameters"),
        ("--model bench_models.py:empty", "no trainable parameters"),
        ("--model bench_models.py:number", "returned int"),
        ("--model bench_models.py:broken", "KeyError: '[/oops]'"),
    ],
)
def test_bad_input_is_refused_before_anything_is_measured(bench, line, message):
    code, out, err, _ = bench(line)
    assert (code, out) == (2, "")
    assert message in err


def test_without_a_compiler_it_says_how_to_go_on(bench, monkeypatch):
    monkeypatch.setattr(compare, "compiler_problem", lambda device: "no C++ compiler was found")
    code, _, err, _ = bench("--shapes 8")
    assert code == 2 and "no C++ compiler" in err and "--paths eager torch" in err
