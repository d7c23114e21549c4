import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.usefixtures("eager")

TRAINING = """\
import os, sys, torch
model = torch.nn.Linear(4, 2)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

def train(steps):
    for _ in range(steps):
        model(torch.ones(4)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
"""


@pytest.fixture
def profile_script(cli, tmp_path, monkeypatch):
    """Profiles TRAINING followed by `ending`. Returns the outcome and the JSON report."""
    monkeypatch.chdir(tmp_path)

    def run(ending, *options, arguments=()):
        Path("job").mkdir(exist_ok=True)
        Path("job/[b]run.py").write_text(TRAINING + ending)
        outcome = cli("profile", "--json", "report.json", *options, "job/[b]run.py", *arguments)
        return outcome, json.loads(Path("report.json").read_text())

    return run


def test_the_report_names_the_optimizer_and_the_command_that_switches_it(
    profile_script, step_costs
):
    (code, out, err), report = profile_script("train(40)", arguments=["a b"])
    (entry,) = report["optimizers"]
    assert code == report["exit_code"] == 0
    assert (entry["name"], entry["tensors"], entry["steps"]) == ("torch.optim.AdamW", 2, 40)
    assert (entry["parameter_bytes"], entry["state_bytes"]) == (40, 88)
    assert entry["share"] == 1
    assert entry["location"].endswith("job/[b]run.py:3")
    assert entry["line"] == "optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)"
    replacement = "compiled-optim run 'job/[b]run.py' 'a b'"
    assert (report["verdict"], report["speed_up"]) == ("switch", 4)
    assert (report["replacement"], err) == (replacement, "")
    assert f"Run `{replacement}`, or begin the script with compiled_optim.enable()." in out
    assert "\x1b" not in out + err


@pytest.mark.slow
def test_a_sweep_has_equal_optimizers_in_one_row(profile_script):
    ending = """
for trial in range(1, 301):
    model = torch.nn.Linear(4, 2 + (trial == 300))
    decay = 0.1 / trial * (trial != 299)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1 / trial, weight_decay=decay)
    train(1)
"""
    (code, out, err), report = profile_script(ending)
    assert (code, err) == (0, "")
    assert [entry["count"] for entry in report["optimizers"]] == [298, 1, 1]
    assert "298 × torch.optim.AdamW" in out


def test_the_script_runs_as_under_python(profile_script, tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job/sibling_of_the_script.py").write_text("STEPS = 3")
    before = sys.argv[:], sys.path[:], sys.modules["__main__"], os.getcwd()
    ending = """
import pickle, sibling_of_the_script
class Config: pass
if __name__ == "__main__":
    print(sys.argv)
    os.chdir("job")
    assert os.path.exists(__file__)
    pickle.dumps(Config())
    sys.stdout = open("log", "w")
    train(sibling_of_the_script.STEPS)
    sys.stdout.close()
"""
    arguments = ["--", "--steps", "1", "--js", "-h", "--", "x"]
    (code, out, _), report = profile_script(ending, "--no-compare", arguments=arguments)
    assert code == 0
    assert str(["job/[b]run.py", *arguments]) in out
    assert "torch.optim.AdamW" in out
    assert report["optimizers"][0]["steps"] == 3
    assert before == (sys.argv, sys.path, sys.modules["__main__"], os.getcwd())


@pytest.mark.parametrize(
    ("ending", "expected_code", "message"),
    [
        ("sys.exit()", 0, ""),
        ("sys.exit(7)", 7, ""),
        ("sys.exit('no data')", 1, "no data"),
        ("raise KeyboardInterrupt", 130, ""),
        ("{}['[red]key']", 1, "KeyError: '[red]key'"),
    ],
)
def test_the_exit_code_is_kept_and_so_are_the_steps(profile_script, ending, expected_code, message):
    (code, _, err), report = profile_script(f"train(2)\n{ending}", "--no-compare")
    assert code == report["exit_code"] == expected_code
    assert message in err
    assert report["optimizers"][0]["steps"] == 2


@pytest.mark.parametrize(("ending", "error"), [("1 / 0", "ZeroDivision"), ("def", "SyntaxError")])
def test_a_crash_shows_only_the_scripts_own_frames(profile_script, ending, error):
    (code, out, err), _ = profile_script(ending)
    assert (code, out) == (1, "")
    assert error in err
    assert err.count('File "') == 1
    assert 'run.py", line 10' in err


@pytest.mark.slow
def test_steps_stops_an_endless_script_that_catches_exceptions(profile_script):
    ending = """
try:
    while True:
        try:
            train(1)
        except Exception:
            pass
finally:
    print("cleaned up")
"""
    options = "--steps", 8, "--trace", "trace.json", "--no-compare"
    (code, out, _), report = profile_script(ending, *options)
    assert (code, report["stopped_early"], report["optimizers"][0]["steps"]) == (0, True, 8)
    assert "cleaned up" in out
    names = [
        event.get("name") for event in json.loads(Path("trace.json").read_text())["traceEvents"]
    ]
    assert names.count("Optimizer.step#AdamW.step") >= 5
    assert "aten::linear" in names


def test_a_module_runs_as_under_python_m(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("profiled_job").mkdir()
    Path("profiled_job/__init__.py").write_text("STEPS = 3")
    ending = "from . import STEPS\ntrain(STEPS)\nprint(__name__, sys.argv)"
    Path("profiled_job/__main__.py").write_text(TRAINING + ending)
    code, out, _ = cli("profile", "--json", "report.json", "-m", "profiled_job", "--steps", "1")
    (entry,) = json.loads(Path("report.json").read_text())["optimizers"]
    main = str(Path("profiled_job/__main__.py").absolute())
    assert (code, entry["steps"], entry["location"]) == (0, 3, f"{main}:3")
    assert f"__main__ {[main, '--steps', '1']}" in out


@pytest.mark.slow
def test_threads_that_outlive_the_script_are_waited_for(profile_script):
    ending = """
import threading, time
from concurrent.futures import ThreadPoolExecutor
sys.idle_pool = ThreadPoolExecutor()
sys.idle_pool.submit(train, 2).result()
threading.Thread(target=lambda: (time.sleep(0.3), train(3))).start()
"""
    (code, _, _), report = profile_script(ending, "--no-compare")
    vars(sys).pop("idle_pool").shutdown()
    assert (code, report["optimizers"][0]["steps"]) == (0, 5)


def test_steps_stops_an_endless_thread_quietly(profile_script):
    ending = "import threading\nthreading.Thread(target=train, args=[10**9]).start()"
    (code, out, err), report = profile_script(ending, "--steps", 4, "--no-compare")
    assert (code, err, report["optimizers"][0]["steps"]) == (0, "", 4)
    assert "cut short" in out


@pytest.mark.slow
@pytest.mark.parametrize(
    "meddling",
    [
        "sys.stdout = io.TextIOWrapper(sys.stdout.buffer)\nprint('theirs')",
        "sys.stdout = io.TextIOWrapper(sys.stdout.detach())\nprint('theirs')\n"
        "sys.stderr.close()\nos.dup2(os.open(os.devnull, os.O_WRONLY), 2)",
    ],
    ids=["rewrapped", "detached and closed"],
)
def test_the_report_survives_what_a_script_does_to_its_streams(tmp_path, meddling):
    script = tmp_path / "job.py"
    script.write_text(f"{TRAINING}import io\n{meddling}\ntrain(2)")
    command = [sys.executable, "-m", "compiled_optim", "profile", script]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[3])
    assert done.returncode == 0, done.stderr
    assert done.stdout.index("theirs") < done.stdout.index("torch.optim.AdamW")
    assert done.stderr == ""


def test_a_script_without_steps_is_told_so(profile_script):
    (code, out, _), report = profile_script("")
    assert (code, report["optimizers"]) == (0, [])
    assert "No optimizer took a step" in out


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([], "name a script"),
        (["-m"], "name a script"),
        (["-m", "no_such_module"], "cannot run the module no_such_module"),
        (["missing.py"], "cannot read the script missing.py"),
        (["--json", "no/such/report.json", "job.py"], "cannot write no/such/report.json"),
        (["--trace", ".", "job.py"], "cannot write ."),
        (["--steps", "0", "job.py"], "must be at least 1"),
    ],
)
def test_bad_usage_is_refused_before_the_script_runs(cli, tmp_path, monkeypatch, argv, message):
    monkeypatch.chdir(tmp_path)
    Path("job.py").write_text("print('ran')")
    code, out, err = cli("profile", *argv)
    assert (code, out) == (2, "")
    assert message in err
