"""perf/: its rivals do the same arithmetic as we do, its suites run, and its results merge."""

import json
from dataclasses import replace
from importlib.util import find_spec
from xml.etree import ElementTree

import pytest
import torch

from compiled_optim.tool.bench.backward import backward_stepping
from compiled_optim.tool.bench.errors import BenchError
from compiled_optim.tool.bench.memory import can_track_peak
from compiled_optim.tool.bench.references import references
from compiled_optim.tool.bench.rules import RULES
from compiled_optim.tool.bench.shapes import Workload, shape_set
from compiled_optim.tool.bench.timing import stepping, time_once
from perf import loops, peers, results
from perf.__main__ import _parser, _plan, main
from perf.case import Case, Row
from perf.models import model_and_batch, resnet50
from perf.suites import SUITES, captured, memory, narrow, situations, startup
from perf.suites.backward import step_in_backward
from perf.suites.steps import peer_factories
from tests.graphs.simulation import simulate_graphs

SHAPES = "6x5,7,4x3x2x2"
needs_peers = pytest.mark.skipif(
    not all(map(find_spec, ("timm", "pytorch_optimizer", "lion_pytorch"))),
    reason="needs perf/requirements.txt",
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


@pytest.mark.parametrize("rule", SUITES["steps"].rules)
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


@pytest.mark.parametrize("name", SUITES["references"].rules)
def test_a_reference_does_what_our_rule_does(name):
    case, rule = Case(name, "6x5,4x3"), RULES[name]
    if not (forms := references(rule, case.device)):
        pytest.skip("needs perf/requirements.txt")
    ours = movement(case, rule.step, rule.stepping)
    for factory in forms.values():
        found = movement(case, lambda p, make=factory: make(p).step, rule.stepping)
        assert_same_movement(found, ours)


@needs_peers
@pytest.mark.parametrize("name", SUITES["caution"].rules)
def test_timm_is_as_cautious_as_our_rule(name):
    case = Case(name, SHAPES)
    rule = replace(case.rule, options=case.rule.options | {"caution": True})

    def alternating(step, params, workload):
        """Constant gradients would never disagree with their average."""
        generator = torch.Generator().manual_seed(0)

        def noisy_step():
            for param in params:
                param.grad.normal_(generator=generator)
            step()

        return stepping(noisy_step, params, workload)

    ours = movement(case, rule.step, alternating)
    assert not torch.allclose(ours, movement(case, case.rule.step, alternating))
    for factory in peers.timm_peers(rule).values():
        assert_same_movement(movement(case, lambda p, f=factory: f(p).step, alternating), ours)


def test_every_rule_is_in_a_suite():
    assert {rule for suite in SUITES.values() for rule in suite.rules} == set(RULES)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("suite", "rule", "shapes", "targets"),
    [
        ("steps", "AdamW", "ppo", ["≥ 4x"]),
        ("steps", "AdamW", SHAPES, [""]),
        ("steps", "RescaleAdam", SHAPES, ["≥ 1.5x"]),
        pytest.param("steps", "SGDLARS", "small", ["≥ 25x", "≥ 15x"], marks=needs_peers),
        ("backward", "Adalite", SHAPES, ["≥ 1x"]),
        ("clipping", "AdamW", SHAPES, ["≥ 1.3x"]),
        ("switched", "AdamW", "ppo", ["≥ 2.5x", ""]),
        ("eager", "AdamW", SHAPES, ["≥ 1x"]),
        ("reassigned", "AdamW", SHAPES, ["≤ 1.5x"]),
        ("experts", "AdamW", "16*4x4", ["≥ 1x"]),
        ("precision", "AdamW", SHAPES, ["", "≥ 1x", "", ""]),
        ("references", "RMSprop", "small", ["≥ 25x"]),
        ("references", "SparseAdam", "200x4", [""]),
        pytest.param("caution", "Lion", SHAPES, [""], marks=needs_peers),
        ("muon", "Muon", "3*8x8", ["", ""]),
        ("muon-gram", "Muon", "32x64", ["≥ 1.3x"]),
        pytest.param("matrix-peers", "NorMuon", "3*8x8", [""], marks=needs_peers),
        ("ema", "AdamW", SHAPES, [""]),
        ("norms", "AdamW", SHAPES, [""]),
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


@pytest.mark.slow
def test_narrow_state_is_weighed_and_timed_beside_the_peers_that_run(monkeypatch, capsys):
    def refuse(params):
        raise NotImplementedError("needs a GPU")

    monkeypatch.setattr(peers, "adamw_8_bit", lambda rule: {"A": refuse, "B": torch.optim.AdamW})
    rows = list(narrow.speed(Case("AdamW", "512x512", seconds=0)))
    targets = ["≤ 4 bytes", "≥ 1.25x", "≤ 2.2 bytes", "≥ 0.85x", "≥ 1x"]
    assert [row.target for row in rows] == targets
    assert rows[0].value == 4 and 2 < rows[2].value <= 2.2 and rows[4].measure.endswith("of B")
    assert "A does not run on cpu" in capsys.readouterr().out


def test_a_rehearsal_steps_ours_once_and_builds_no_plain_peer(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(peers, "require", lambda packages: None)
    monkeypatch.setattr(torch.optim.AdamW, "step", None)
    (row,) = SUITES["steps"].run(Case("AdamW", "ppo", rehearsal=True))
    assert row.times["ours"]["runs"] == 1
    assert main(["steps", "--rules=AdamW", "--sets=ppo", "--build", f"--out={tmp_path}"]) == 0
    assert "speed-up" not in capsys.readouterr().out and not any(tmp_path.iterdir())


def test_only_adamw_and_lamb_step_on_the_tiny_sets(monkeypatch):
    monkeypatch.setattr(peers, "require", lambda packages: None)
    plan = _plan(_parser().parse_args(["steps", "clipping", "--sets", "ppo"]), torch.device("cpu"))
    assert plan == [("steps", Case("AdamW", "ppo")), ("steps", Case("Lamb", "ppo"))]


def seen_by_steps(make_contender, shapes, look):
    """What `look(params)` gives at the start of each step."""
    case, seen = Case("AdamW", shapes), []

    def factory(params):
        optimizer = torch.optim.SGD(params)
        optimizer.register_step_pre_hook(lambda *_: seen.append(look(params)))
        return optimizer

    contender = make_contender(case, factory)
    for _ in range(2):
        time_once(contender, case.device)
    return seen


def test_reassigning_moves_every_weight():
    seen = seen_by_steps(situations.reassigning, SHAPES, lambda ps: [p.detach() for p in ps])
    assert all(old.data_ptr() != new.data_ptr() for old, new in zip(*seen, strict=True))


def test_routing_steps_every_expert_and_then_the_same_few_for_each_contender():
    def active(params):
        return {index for index, param in enumerate(params) if param.grad is not None}

    seen = seen_by_steps(situations.routing, "64*2x2", active)
    assert [len(indices) for indices in seen] == [64, 8, 8] and seen[1] != seen[2]
    assert seen == seen_by_steps(situations.routing, "64*2x2", active)


def test_the_resnet_has_the_shapes_of_its_set():
    with torch.device("meta"):
        model = resnet50()
        assert model(torch.empty(2, 3, 64, 64)).shape == (2, 1000)
    assert [p.shape for p in model.parameters()] == [spec.shape for spec in shape_set("resnet50")]


@pytest.mark.parametrize("rule", ["AdamW", "Lamb"])
def test_host_time_is_held_to_torchs(rule, device):
    row = captured.host_time(Case(rule, SHAPES, str(device), seconds=0))
    assert row.target == "≤ 1x" and row.value > 0


@pytest.mark.slow
def test_capture_steps_python_is_timed_on_replays_without_a_gpu(monkeypatch):
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.LazyLinear(2))
    model(torch.empty(2, 3, 32, 32))
    monkeypatch.setattr(captured, "resnet50", lambda: model)
    (row,) = SUITES["capture-step"].run(Case("AdamW", "resnet50", seconds=0))
    assert row.target == "≤ 0.3 ms" and row.value > 0


@pytest.mark.slow
@pytest.mark.parametrize("rule", SUITES["odd-shapes"].rules)
def test_what_is_hard_on_a_gpu_is_held_to_torchs_time(rule):
    (row,) = SUITES["odd-shapes"].run(Case(rule, SHAPES, seconds=0))
    assert row.target == "≥ 1x" and row.value > 0


@pytest.mark.slow
def test_whole_updates_are_timed_beside_their_rivals_with_stand_ins_for_cuda(monkeypatch):
    simulate_graphs(monkeypatch)
    case = Case("AdamW", "sac", seconds=0, rehearsal=True)
    rows = list(SUITES["updates"].run(case))
    assert [row.target for row in rows] == ["≥ 3x", "≥ 0.95x", "", "≤ 50 µs"]


@pytest.mark.slow
def test_first_steps_are_timed_in_a_new_process(tmp_path):
    assert startup.first_steps(Case("AdamW", SHAPES), tmp_path, tmp_path / "store") > 0


def test_only_the_warm_start_finds_a_store_and_none_finds_other_caches(monkeypatch, tmp_path):
    used, starts = {tmp_path / "filled"}, []

    def python(arguments, caches, store, root=startup.ROOT):
        starts.append((caches in used, store in used, root == startup.ROOT))
        used.update((caches, store))
        return "1.0" if root == startup.ROOT else "4.0"

    monkeypatch.setattr(startup, "_python", python)
    monkeypatch.setattr(startup, "export_baseline", lambda folder: tmp_path)
    monkeypatch.setattr(startup, "warm_store", lambda case: tmp_path / "filled")
    rows = [(row.value, row.target) for row in startup.startup(Case("Lamb", "nanogpt"))]
    assert rows == [(1, ""), (0.25, "≤ 0.5x"), (1, "≤ 0.3 s"), (1, "≤ 0.5 s")]
    cold, baseline, warm = (False, False, True), (False, False, False), (False, True, True)
    assert starts == [cold, baseline, warm, cold]


@pytest.mark.parametrize("missing", ["git", "commit"])
def test_a_missing_baseline_is_explained(missing, monkeypatch, tmp_path, capsys):
    if missing == "git":
        monkeypatch.setenv("PATH", str(tmp_path))
    else:
        monkeypatch.setattr(startup, "BASELINE", "0" * 40)
    assert main(["startup", "--sets", "nanogpt", "--no-save"]) == 1
    err = capsys.readouterr().err
    assert "needs git and a clone" in err and "Traceback" not in err


@pytest.mark.slow
@pytest.mark.skipif(not can_track_peak(torch.device("cpu")), reason="needs Linux's /proc")
def test_live_gradients_are_all_there_unless_stepping_in_backward():
    case = Case("AdamW", "small")
    model, _ = model_and_batch("small", case.device)
    total = sum(param.nbytes for param in model.parameters())
    assert memory.training_peaks(case, in_backward=False)["live"] == total
    assert 0 < memory.training_peaks(case, in_backward=True)["live"] <= total


@pytest.mark.slow
@pytest.mark.skipif(not can_track_peak(torch.device("cpu")), reason="needs /proc")
@pytest.mark.parametrize(("rule", "state"), [("Adafactor", 6 + 5 + 7 + 2), ("Muon", 30 + 14 + 1)])
def test_scratch_is_counted_beyond_the_state_that_the_rule_really_keeps(rule, state):
    case = Case(rule, "6x5,7")
    assert memory.one_step(case, case.workload)["needed"] == 4 * (2 * 37 + state)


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


@pytest.mark.slow
def test_the_command_runs_only_the_chosen_cases(tmp_path, capsys):
    assert main(["clipping", "--sets", "small", "--seconds", "0", "--out", str(tmp_path)]) == 0
    document = json.loads((tmp_path / "cpu.json").read_text())
    assert document["machine"]["compilation"] == "off"
    assert list(document["suites"]["clipping"]["AdamW"]) == ["small"]
    assert "speed-up over clip_grad_norm_" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("captured", "choose from fused, ppo-example, steps"),
        ("--sets vit", "ppo, small, resnet50"),
        ("sparse --rules SGD", "none of these suites"),
    ],
)
def test_the_command_refuses_what_it_cannot_run(line, message, capsys):
    assert main(line.split()) == 2
    assert message in capsys.readouterr().err


def test_a_missing_peer_says_what_to_install():
    with pytest.raises(BenchError, match=r"absent_peer not installed.*perf/requirements\.txt"):
        peers.require(["torch", "absent_peer"])
