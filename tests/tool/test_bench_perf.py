"""perf/: its rivals do the same arithmetic as we do, its suites run, and its results merge."""

import json
from importlib.util import find_spec
from xml.etree import ElementTree

import pytest
import torch

from compiled_optim.bench.backward import backward_stepping
from compiled_optim.bench.errors import BenchError
from compiled_optim.bench.memory import can_track_peak
from compiled_optim.bench.rules import IN_BACKWARD, RULES
from compiled_optim.bench.shapes import Workload
from compiled_optim.bench.timing import stepping, time_once
from perf import loops, peers, results
from perf.__main__ import main
from perf.case import Case, Row
from perf.models import model_and_batch
from perf.suites import SUITES, memory
from perf.suites.backward import step_in_backward
from perf.suites.steps import peer_factories

SHAPES = "6x5,7,4x3x2x2"
needs_peers = pytest.mark.skipif(
    not (find_spec("timm") and find_spec("pytorch_optimizer")), reason="needs perf/requirements.txt"
)
pytestmark = pytest.mark.usefixtures("eager")


def movement(case, make_step, wrap=stepping):
    """How far three steps move each weight, in float64 so that small moves can be compared."""
    workload = Workload([spec.double() for spec in case.specs], case.device)
    params = workload.parameters()
    contender = wrap(make_step(params), params, workload)
    for _ in range(3):
        time_once(contender, case.device)
    moves = [(p - start).flatten() for p, start in zip(params, workload.parameters(), strict=True)]
    return torch.cat(moves).detach()


def assert_same_movement(found, expected):
    assert expected.any()
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-12)


@pytest.mark.parametrize("rule", [name for name in RULES if name not in IN_BACKWARD])
def test_a_loop_does_what_our_rule_does(rule):
    case = Case(rule, SHAPES)
    found = movement(case, lambda params: loops.loop_step(case.rule, params))
    assert_same_movement(found, movement(case, case.rule.step))


@pytest.mark.parametrize("rule", SUITES["backward"].rules)
def test_a_loop_in_hooks_does_what_our_rule_does(rule):
    case = Case(rule, SHAPES)

    def hooked(params):
        loops.attach_loop_hooks(case.rule, params)
        return torch.Tensor.backward

    ours = movement(case, lambda params: step_in_backward(case.rule, params), backward_stepping)
    assert_same_movement(movement(case, hooked, backward_stepping), ours)


@needs_peers
@pytest.mark.parametrize("rule", ["AdamW", "Lamb", "SGDLARS"])
def test_a_peer_does_what_our_rule_does(rule):
    case = Case(rule, "6x5,4x3x2x2")  # no vector, which pytorch_optimizer's LARS leaves unscaled
    ours = movement(case, case.rule.step)
    for factory in peer_factories(case).values():
        assert_same_movement(movement(case, lambda p, make=factory: make(p).step), ours)


@pytest.mark.parametrize(
    ("suite", "rule", "shapes", "targets"),
    [
        ("steps", "AdamW", SHAPES, ["≥ 1x"]),
        ("steps", "RescaleAdam", SHAPES, ["≥ 1.5x"]),
        pytest.param("steps", "SGDLARS", SHAPES, ["≥ 2.2x", "≥ 1.8x"], marks=needs_peers),
        ("backward", "Adalite", SHAPES, ["≥ 1x"]),
        ("clipping", "AdamW", SHAPES, ["≥ 1.3x"]),
        ("precision", "AdamW", SHAPES, ["", "", ""]),
        ("sparse", "SparseLamb", "200x4", ["≥ 10x", ""]),
        ("scaling", "AdamW", SHAPES, ["≤ 11x", "≤ 11x"]),
        ("iterations", "AdamW", "small", [""]),
        pytest.param("sharded", "Lamb", "6x5,7", ["", ""], marks=needs_peers),
    ],
)
def test_a_suite_gives_its_rows(suite, rule, shapes, targets):
    rows = list(SUITES[suite].run(Case(rule, shapes, seconds=0)))
    assert [row.target for row in rows] == targets
    assert all(row.value > 0 and len(row.times) >= 2 for row in rows)


@pytest.mark.skipif(not can_track_peak(torch.device("cpu")), reason="needs Linux's /proc")
def test_live_gradients_are_all_there_unless_stepping_in_backward():
    case = Case("AdamW", "small")
    model, _ = model_and_batch("small", case.device)
    total = sum(param.nbytes for param in model.parameters())
    assert memory.training_peaks(case, in_backward=False)["live"] == total
    assert 0 < memory.training_peaks(case, in_backward=True)["live"] <= total


@pytest.mark.parametrize(
    ("value", "at_most", "targets", "verdict"),
    [
        (6, False, (6, 4), "met"),
        (5, False, (6, 4), "missed (4x met)"),
        (3, False, (6, 4), "missed"),
        (3, True, (2,), "missed"),
        (1, True, (2,), "met"),
        (float("nan"), True, (2,), "missed"),
        (1, False, (), ""),
    ],
)
def test_verdicts(value, at_most, targets, verdict):
    assert Row("", value, "x", targets, at_most).verdict == verdict


def test_results_merge_by_case_and_never_across_machines(tmp_path):
    def save(device, rule, value):
        row = Row("speed-up", value, "x", (6,), charted=True)
        results.save(tmp_path, {"device": device}, "steps", Case(rule, "small"), [row])
        results.render(tmp_path)
        return (tmp_path / "README.md").read_text(encoding="utf-8")

    save("A & B", "AdamW", 1.0)
    save("A & B", "Lamb", 0.5)
    table = save("A & B", "AdamW", 7.0)
    assert "| AdamW | small | speed-up | 7x | ≥ 6x | met |" in table and "| 1x |" not in table
    assert "| Lamb | small | speed-up | 0.5x | ≥ 6x | missed |" in table
    labels = set(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())
    assert {"CPU: A & B", "AdamW, small", "7x", "Lamb, small"} <= labels
    assert "Lamb" not in save("C", "AdamW", 7.0)


def test_the_command_runs_only_the_chosen_cases(tmp_path, capsys):
    assert main(["clipping", "--sets", "small", "--seconds", "0", "--out", str(tmp_path)]) == 0
    document = json.loads((tmp_path / "cpu.json").read_text())
    assert document["machine"]["compilation"] == "off"
    assert list(document["suites"]["clipping"]["AdamW"]) == ["small"]
    assert "speed-up over clip_grad_norm_" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("captured", "choose from steps, backward"),
        ("--sets vit", "choose from small"),
        ("sparse --rules SGD", "none of these suites"),
    ],
)
def test_the_command_refuses_what_it_cannot_run(line, message, capsys):
    assert main(line.split()) == 2
    assert message in capsys.readouterr().err


def test_a_missing_peer_says_what_to_install():
    with pytest.raises(BenchError, match=r"absent_peer not installed.*perf/requirements\.txt"):
        peers.require(["torch", "absent_peer"])
