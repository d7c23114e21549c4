"""The worker's loop runs in a thread here, and its builds are pretended."""

import contextlib
import errno
import os
import sys
import threading
import time
from multiprocessing.connection import Pipe
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import compiled_optim as co
from compiled_optim._torch import private
from compiled_optim.engine import compile_mode, native
from compiled_optim.kernels import build_queue as queue_module
from compiled_optim.kernels import loader, worker
from compiled_optim.kernels.build_queue import BuildQueue, CompileError
from compiled_optim.kernels.store import Entry, warn_once
from compiled_optim.kernels.target import Target

TARGET = Target("cpu", "AVX2")


class ThreadWorker:
    def __init__(self, gives_way):
        self.gives_way = gives_way
        self.connection, theirs = Pipe()

        def serve():
            with contextlib.suppress(EOFError, OSError):
                worker._Server(theirs).run(os.getppid())

        threading.Thread(target=serve, daemon=True).start()


@pytest.fixture
def builder(monkeypatch):
    module = SimpleNamespace(build=lambda what, target: Entry({}, {"library": bytes(10**6)}))
    monkeypatch.setitem(sys.modules, "compiled_optim.kernels.build", module)
    return module


@pytest.fixture
def queue(builder, monkeypatch, tmp_path):
    """A process that has loaded nothing, and an empty store."""
    fresh = BuildQueue()
    monkeypatch.setenv("COMPILED_OPTIM_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("COMPILED_OPTIM_COMPILE", raising=False)
    monkeypatch.setattr(queue_module, "Worker", ThreadWorker)
    monkeypatch.setattr(native, "_is_settled", True)
    monkeypatch.setattr(loader, "build_queue", fresh)
    monkeypatch.setattr(loader, "_loaded", {})
    monkeypatch.setattr(loader, "_by_key", {})
    monkeypatch.setattr(compile_mode, "build_queue", fresh)
    warn_once.cache_clear()
    yield fresh
    fresh._dismiss()


def fail(*_, **__):
    raise AttributeError("torch has changed")


def parameter():
    p = torch.nn.Parameter(torch.zeros(3))
    p.grad = torch.ones(3)
    return p


def test_builds_go_on_while_the_parent_reads_nothing(queue, tmp_path):
    for key in "abcdef":
        queue.submit(key, "source", TARGET, "SGD")
    deadline = time.monotonic() + 30
    while len(list(tmp_path.glob("*.zip"))) < 6:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    assert queue.wait("abcdef")


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS], ids=["full", "read-only"])
def test_an_entry_that_cannot_be_kept_still_arrives(queue, code, monkeypatch, tmp_path):
    def write_half(file, data):
        file.write_text("half")
        raise OSError(code, os.strerror(code), str(file))

    monkeypatch.setattr(Path, "write_bytes", write_half)
    with pytest.warns(UserWarning, match=f"cannot keep.*{os.strerror(code)}") as caught:
        for key in "ab":
            queue.submit(key, "source", TARGET, "SGD")
            queue.wait()
    assert len(caught) == 1 and queue.take("b")[0].binaries["library"]
    assert {file.suffix for file in tmp_path.iterdir()} <= {".lock"}


def test_ctrl_c_in_the_middle_of_a_reply(queue, builder):
    go = threading.Event()
    builder.build = lambda *_: go.wait() and Entry({}, {"library": b"code"})
    queue.submit("a", "source", TARGET, "SGD")
    connection = queue._worker.connection

    def interrupted():
        os.read(connection.fileno(), 2)
        raise KeyboardInterrupt

    connection.recv = interrupted
    go.set()
    with pytest.raises(KeyboardInterrupt):
        queue.wait(["a"])
    assert queue.wait(["a"]) and queue.take("a")[0].binaries["library"] == b"code"


def test_a_worker_that_keeps_ending_is_an_error_and_a_later_order_tries_again(queue, monkeypatch):
    monkeypatch.setattr(queue_module, "Worker", fail)
    queue.submit("a", "source", TARGET, "SGD")
    with pytest.raises(CompileError, match="keeps ending"):
        queue.take("a")
    monkeypatch.setattr(queue_module, "Worker", ThreadWorker)
    queue.submit("a", "source", TARGET, "SGD")
    assert queue.wait(["a"]) and queue.take("a")


@pytest.mark.parametrize("compile", [None, True])
def test_only_what_the_outermost_optimizer_needs_stays_ordered(queue, compile, monkeypatch):
    monkeypatch.setattr(queue, "_catch_up", lambda: None)
    inner = co.SGD([parameter()])
    unwrapped = set(queue._pending)
    co.LARS(inner, compile=compile)
    assert set(queue._pending) == set(inner._engine.mode._keys)
    assert not unwrapped <= set(queue._pending)


def test_convert_orders_nothing_for_its_stand_in(queue, monkeypatch):
    monkeypatch.setattr(queue, "_catch_up", lambda: None)
    opt = co.convert(torch.optim.SGD([torch.nn.Parameter(torch.zeros(3, dtype=torch.float64))]))
    assert set(queue._pending) == set(opt._engine.mode._keys)


@pytest.mark.parametrize("compile", [None, "background"])
@pytest.mark.parametrize("where", ["worker", "loading", "key", "ranks"])
def test_a_failure_of_torch_gives_a_warning_and_eager_steps(
    queue, builder, where, compile, monkeypatch
):
    owner, name = {
        "worker": (builder, "build"),
        "loading": (private, "undisturbed"),
        "key": (loader.target, "key_of"),
        "ranks": (private, "shared_store"),
    }[where]
    monkeypatch.setattr(owner, name, fail)
    if where == "ranks":
        monkeypatch.setattr(loader, "load", lambda *_: [])
        monkeypatch.setattr(loader, "start_building", lambda *_: [])
    p = parameter()
    opt = co.SGD([p], lr=1.0, compile=compile)
    queue.wait()
    with pytest.warns(UserWarning, match="runs eagerly.*torch has changed"):
        opt.step()
    opt.step()
    assert p.tolist() == [-2] * 3 and not opt.compiled and not queue._pending


def test_a_wait_replaces_a_worker_that_gives_way(queue, builder):
    release = threading.Event()
    build = builder.build
    builder.build = lambda what, target: release.wait(30) and build(what, target)
    queue.set_background(True)
    queue.submit("f" * 32, "source", TARGET, "a library")
    assert queue._worker.gives_way
    threading.Timer(0.2, release.set).start()
    assert queue.wait(["f" * 32])
    assert not queue._worker.gives_way


def test_a_thread_that_has_built_stays_alive(queue, builder):
    """With it would go the device guard that a CUDA build of torch needs for the next build."""
    threads = []
    build = builder.build
    builder.build = lambda *request: threads.append(threading.current_thread()) or build(*request)
    queue.submit("a" * 32, "source", TARGET, "a library")
    assert queue.wait(["a" * 32])
    threads[0].join(0.2)
    assert threads[0].is_alive()
