"""Real workers and real builds. Each costs many seconds, so a test covers several claims."""

import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from compiled_optim.kernels.store import unpack
from compiled_optim.kernels.target import compiler_name
from tests.kernels.processes import PRELUDE, environment, python, run

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("store")]

EIGHT_DAEMONS = """
import multiprocessing
with open(sys.argv[1], "a") as runs:
    runs.write("ran ")

def train():
    p, opt = make()
    opt.step()
    check(p, opt)
    native.fetch()

context = multiprocessing.get_context("fork")
children = [context.Process(target=train, daemon=True) for _ in range(8)]
for child in children:
    child.start()
for child in children:
    child.join()
assert [child.exitcode for child in children] == [0] * 8
"""


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """Eight processes fill an empty store, through a compiler that notes what it is asked for."""
    folder = tmp_path_factory.mktemp("first")
    store, script, calls, runs = (folder / n for n in ("a store", "train.py", "calls", "runs"))
    real = Path(shutil.which(compiler_name()))
    spy = folder / real.name
    spy.write_text(
        f'#!/bin/sh\necho "$*" >> {shlex.quote(str(calls))}\nexec {shlex.quote(str(real))} "$@"\n'
    )
    spy.chmod(0o755)
    script.write_text(PRELUDE + EIGHT_DAEMONS)
    path = f"{folder}:{environment(store)['PATH']}"
    log = python(script, runs, store=store, CXX=real.name, PATH=path).stderr
    return SimpleNamespace(store=store, calls=calls.read_text(), runs=runs.read_text(), log=log)


@pytest.fixture
def store(first, tmp_path):
    return shutil.copytree(first.store, tmp_path / "my kernels")


def targets_in(store):
    return sorted(unpack(file).meta["target"] for file in store.glob("*.zip"))


def test_eight_processes_build_each_kernel_once(first):
    builds = [line for line in first.calls.splitlines() if "kernel.cpp" in line]
    assert len(builds) == len(targets_in(first.store)) > 1
    assert {file.suffix for file in first.store.iterdir()} <= {".zip", ".lock"}


def test_the_worker_does_not_run_the_script(first):
    assert first.runs == "ran "


def test_a_long_wait_prints_one_line_in_each_process(first):
    lines = [line for line in first.log.splitlines() if "compiled_optim" in line]
    assert len(lines) == 8
    assert all("kernels of SGD" in line and "happens once" in line for line in lines)


def test_a_later_process_needs_no_compiler_and_no_tracing(store):
    script = """
from compiled_optim.engine.storage import tracker
for compile in (None, "background"):
    p, opt = make(compile=compile)
    opt.step()
    opt.step()
    check(p, opt, 2)
assert tracker.library and build_queue._worker is None
assert "torch._inductor.compile_fx" not in sys.modules
from torch._dynamo.utils import counters
assert not counters["frames"] and not counters["stats"]
"""
    assert "compiled_optim" not in run(script, store, CXX=store / "nowhere").stderr


def test_a_filled_store_without_the_tracker_or_a_compiler_is_quiet(store):
    for file in store.glob("*.zip"):
        if unpack(file).meta["label"] == "the tracker":
            file.unlink()
    script = "p, opt = make()\nopt.step()\ncheck(p, opt)"
    assert "compiled_optim" not in run(script, store, CXX=store / "nowhere").stderr


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="needs AVX-512")
def test_kernels_of_another_vector_width_are_not_used(store):
    before = targets_in(store)
    script = "p, opt = make()\nopt.step()\ncheck(p, opt)"
    run(script, store, ATEN_CPU_CAPABILITY="avx2", TORCHINDUCTOR_CACHE_DIR=store)
    assert targets_in(store) == sorted([*before, *["AVX2"] * before.count("AVX512")])


def test_truncated_entries_a_killed_worker_and_a_flop_counter(store):
    """The script comes on standard input, and the tracker is built before the kernels."""
    before = targets_in(store)
    for file in store.glob("*.zip"):
        file.write_bytes(file.read_bytes()[:-500])
    script = """
from torch.utils.flop_counter import FlopCounterMode
p, opt = make()
process = build_queue._worker.process
assert process.poll() is None, "the worker starts at construction"
process.kill()
opt._engine.mode.request(())
native.fetch()
assert process.returncode is not None
with FlopCounterMode(display=False):
    opt.step()
opt.step()
check(p, opt, 2)
if "AVX" in torch.backends.cpu.get_cpu_capability():
    assert any("at::vec" in str(kernel.entry.meta) for kernel in loader._loaded.values())
if os.fork() == 0:
    assert build_queue._worker is None
    os._exit(0)
assert os.wait()[1] == 0
"""
    log = python("-W", "always::ResourceWarning", "-", input=PRELUDE + script, store=store).stderr
    assert "ResourceWarning" not in log
    assert targets_in(store) == before


def test_the_background_with_a_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    script = """
p, opt = make()
opt.step()
steps = 1
assert not opt.compiled and "being built" in opt.explain()
while not opt.compiled:
    assert opt._engine.mode.is_building
    time.sleep(0.1)
    opt.step()
    steps += 1
check(p, opt, steps)
"""
    log = run(script, tmp_path / "file/store", COMPILED_OPTIM_COMPILE="background").stderr
    assert log.count("Warning: compiled_optim builds its kernels in every process") == 1
    assert "happens once" not in log


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_worker_goes_when_its_parent_is_killed(tmp_path):
    script = PRELUDE + "make()\nprint(build_queue._worker.process.pid, flush=True)\ntime.sleep(100)"
    command = [sys.executable, "-c", script]
    env = environment(tmp_path / "s", TMPDIR=tmp_path)
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as parent:
        status = Path(f"/proc/{int(parent.stdout.readline())}/status")
        parent.kill()

    def is_alive():
        try:
            return "zombie" not in status.read_text()
        except OSError:
            return False

    deadline = time.monotonic() + 60
    while is_alive() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not is_alive()
    assert not list(tmp_path.glob("compiled_optim_worker_*"))
