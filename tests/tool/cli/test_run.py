"""`compiled-optim run`. Each process that imports torch takes seconds, so few tests start one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = str(Path(__file__).parents[3])
TOOL = [sys.executable, "-m", "compiled_optim", "run"]
NOTHING = "compiled_optim: nothing was switched, as no optimizer took our step\n"
SHOW_FLAGS = "import sys; print(sys.argv, sys.flags, sys.warnoptions, sys.stdout.write_through)"


@pytest.fixture
def start(tmp_path):
    """Runs a command in a folder that holds `files`."""

    def run(command, files, **options):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        path = os.pathsep.join([ROOT, str(tmp_path / "site")])
        settings = dict(PYTHONPATH=path, COMPILED_OPTIM_COMPILE="0", GLOO_SOCKET_IFNAME="lo")
        options |= dict(cwd=tmp_path, env=os.environ | settings, capture_output=True, text=True)
        done = subprocess.run(command, timeout=600, **options)
        return done.returncode, done.stdout, done.stderr

    return run


SHOW = """\
import sys
print(__name__, sys.argv, sys.path, sys.flags.optimize, input(), sys.customized)
assert "torch" not in sys.modules
sys.exit(7) if sys.argv[1] == "exit" else {}["key"]
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", [["job/__main__.py"], ["-m", "job"], ["job"]], ids=" ".join)
@pytest.mark.parametrize("ending", ["exit", "raise"])
def test_a_script_cannot_tell_it_from_python(start, name, ending):
    files = {"job/__main__.py": SHOW, "site/sitecustomize.py": "import sys; sys.customized = 1"}
    argv = [*name, ending, "--state-bits", "3", "--", "-h", "a b"]
    expected = start([sys.executable, "-B", *argv], files, input="typed")
    assert expected[0] == {"exit": 7, "raise": 1}[ending]
    assert "typed 1" in expected[1]
    command = [sys.executable, "-B", *TOOL[1:], "--background", *argv]
    assert start(command, files, input="typed") == (*expected[:2], expected[2] + NOTHING)


@pytest.mark.slow
@pytest.mark.parametrize(
    "argv",
    [
        ["-u", "job.py", "-u"],
        ["-OO", "-W", "error", "-Xutf8", "-c", SHOW_FLAGS, "--background"],
        ["-Bmjob", "x"],
        ["-uc", SHOW_FLAGS],
        ["./job"],
        ["test"],
    ],
    ids=lambda argv: argv[0],
)
def test_it_takes_what_python_takes(start, tmp_path, argv):
    files = dict.fromkeys(["job.py", "job", "test"], SHOW_FLAGS)
    expected = start([sys.executable, *argv], files)
    (tmp_path / "job").chmod(0o755)
    assert expected[0] == 0
    assert start([*TOOL, "--state-bits=8", *argv], files) == (*expected[:2], NOTHING)


@pytest.mark.slow
def test_a_program_gets_its_usual_signals(start):
    command = ["bash", "-c", "yes | head -1; echo ${PIPESTATUS[0]}; trap -p"]
    assert start([*TOOL, *command], {}) == start(command, {})


@pytest.mark.slow
def test_a_program_gets_the_options_from_a_command_that_never_imports_torch(start):
    files = {"site/torch.py": "raise SystemExit('torch was imported')"}
    options = ["--state-bits", "8", "--precision", "master", "--background"]
    code, out, _ = start([*TOOL, *options, "printenv", "COMPILED_OPTIM_ENABLE"], files)
    assert code == 0
    assert json.loads(out) == {"state_bits": 8, "precision": "master", "compile": "background"}


RANKS = """\
import json, multiprocessing, os, sys

def train(rank):
    import torch, torch.distributed as dist
    from torch.optim import AdamW

    store = "file://" + os.path.abspath("store")
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)

    def losses(cls):
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2))
        optimizer = cls(model.parameters(), lr=0.05, betas=(0.5, 0.9))
        for x in torch.randn(2, 3, 4)[rank]:
            optimizer.zero_grad()
            model(x).square().sum().backward()
            optimizer.step()
        return optimizer, model.module.weight.flatten().tolist()

    ours, found = losses(AdamW)
    with sys.modules["compiled_optim.integrations.switch"].paused():
        _, expected = losses(AdamW)
    with open(f"{rank}.json", "w") as file:
        json.dump(["32-bit" in ours.explain(), found, expected], file)
    dist.destroy_process_group()

if "RANK" in os.environ:
    train(int(os.environ["RANK"]))
elif __name__ == "__main__":
    other = multiprocessing.get_context("spawn").Process(target=train, args=[1], daemon=True)
    other.start()
    train(0)
    other.join()
    sys.exit(other.exitcode)
"""


BITS = ["--state-bits", "32"]
ON_FILES = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--rdzv-endpoint=meeting"]
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
ACCELERATE = ["-m", "accelerate.commands.launch", "--cpu", "--num_processes=1"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [[sys.executable, *TORCHRUN, *ON_FILES, *TOOL[1:], *BITS], [*TOOL, *BITS, *ACCELERATE]],
    ids=["inside torchrun", "around accelerate launch, with a spawned rank"],
)
def test_two_ranks_are_switched(start, tmp_path, monkeypatch, command):
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    code, out, err = start([*command, "ranks.py"], {"ranks.py": RANKS})
    assert (code, out) == (0, ""), err
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    is_ours, found, expected = first
    assert (is_ours, second) == (True, first)
    assert found == pytest.approx(expected, abs=1e-6)
    assert err.count("AdamW is switched to compiled_optim.AdamW with state_bits=32\n") == 2
    assert NOTHING not in err


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([], "name a script"),
        (["-m"], "name a script"),
        (["no-such-launcher", "job.py"], "no script or program named no-such-launcher"),
        (["-uI", "job.py"], "-E, -I and -S"),
        (["--state-bits", "4", "job.py"], "invalid choice"),
    ],
)
def test_bad_usage_is_named(cli, argv, message):
    code, out, err = cli("run", *argv)
    assert (code, out) == (2, "")
    assert message in err
