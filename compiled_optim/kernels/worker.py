"""The process that builds kernels, away from the user's Dynamo state, threads and modes."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple, Protocol

from .source import Source
from .store import Entry, Store
from .target import Target

# It holds some hundreds of megabytes, but starting it again takes seconds.
_IDLE_SECONDS = 90
_THREADS = 3


class Job(Protocol):
    """Whatever else is built in a worker and kept in the store."""

    def build(self, target: Target) -> Entry: ...


# A kernel, the C++ source of a library, or a job.
Buildable = Source | str | Job


class Request(NamedTuple):
    key: str
    what: Buildable
    target: Target
    store: Store
    label: str


class Reply(NamedTuple):
    key: str
    # The entry and whether it has been checked, or else why there is none.
    result: tuple[Entry, bool] | str
    why_not_kept: str | None = None


class Worker:
    """The parent's end. It sends a `Request`, or a key to withdraw one, and gets `Reply`s."""

    def __init__(self, gives_way: bool = False) -> None:
        self.gives_way = gives_way
        self.connection, theirs = Pipe()
        # These would change the code without changing its key.
        shaping = ("TORCHINDUCTOR_", "TORCHDYNAMO_", "TORCH_COMPILE_", "TRITON_")
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(shaping) or name.endswith("_PATH")
        }
        # The working folder may have changed since this package was found in it.
        folders = [*sys.path, str(Path(__file__).parents[2])]
        environment.update(
            PYTHONPATH=os.pathsep.join(map(os.path.abspath, folders)),
            # A context of its own would cost the GPU half a gigabyte.
            CUDA_VISIBLE_DEVICES="",
        )
        start = f"from {__name__} import serve; serve({theirs.fileno()}, {os.getpid()})"
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-W", "ignore", "-c", start],
                env=environment,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=None if "TORCH_LOGS" in environment else subprocess.DEVNULL,
                # Ctrl-C in the terminal is for the parent, and the compilers end with the worker.
                process_group=0,
            )
        if gives_way:
            _give_way(self.process.pid)
        # It leaves by itself, when idle or once the connection is closed, and must not be a zombie.
        threading.Thread(target=self.process.wait, daemon=True).start()


def _give_way(task: int) -> None:
    """Lower its priority. Taking a core from training would stall each parallel operation."""
    with contextlib.suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, task, 19)


def serve(descriptor: int, parent: int) -> None:
    user = os.getuid()
    os.environ["HEADER_DIR"] = os.path.join(tempfile.gettempdir(), f"compiled_optim_{user}")
    # Inductor's own caches start empty, so nothing in them can be from another machine.
    scratch = tempfile.tempdir = tempfile.mkdtemp(prefix="compiled_optim_worker_")
    os.environ.update(TMPDIR=scratch, TORCHINDUCTOR_CACHE_DIR=scratch, TRITON_CACHE_DIR=scratch)
    try:
        _Server(Connection(descriptor)).run(parent)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)


class _Server:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._replies: SimpleQueue[Reply] = SimpleQueue()
        self._waiting: dict[str, Request] = {}
        self._running: list[Future[None]] = []
        # Its threads never end. A CUDA build of torch that sees no GPU registers a device guard for
        # the whole process, and frees it with the first thread that has used fake tensors.
        self._threads = ThreadPoolExecutor(_THREADS)

    def run(self, parent: int) -> None:
        threading.Thread(target=self._send_replies, daemon=True).start()
        last_work = time.monotonic()
        # A forked child may hold the pipe open after the parent has gone.
        while os.getppid() == parent and time.monotonic() < last_work + _IDLE_SECONDS:
            while self._connection.poll(0.05):
                message = self._connection.recv()
                if isinstance(message, str):
                    self._waiting.pop(message, None)
                else:
                    self._waiting[message.key] = message
            self._running = [build for build in self._running if not build.done()]
            while len(self._running) < _THREADS and (request := self._next()):
                del self._waiting[request.key]
                self._running.append(self._threads.submit(self._answer, request))
            if self._running:
                last_work = time.monotonic()

    def _next(self) -> Request | None:
        """Kernels come first: nothing waits for a library."""
        for request in self._waiting.values():
            if isinstance(request.what, Source):
                return request
        if self._running:
            return None
        return next(iter(self._waiting.values()), None)

    def _answer(self, request: Request) -> None:
        try:
            self._replies.put(obtain(request))
        except BaseException as error:  # without a reply the parent would wait in vain
            problem = f"{type(error).__name__}: {str(error).strip()[:600]}"
            self._replies.put(Reply(request.key, problem))

    def _send_replies(self) -> None:
        """The parent may not read before its first step, and a full pipe must stop no build."""
        while True:
            self._connection.send(self._replies.get())


def obtain(request: Request) -> Reply:
    """Build the entry and keep it, unless another process does."""
    key, what, target, store, label = request
    with store.building(key):
        if found := store.find(key):
            return Reply(key, found)
        from .build import build

        entry = build(what, target) if isinstance(what, Source | str) else what.build(target)
        is_library = isinstance(what, str)
        entry.meta.update(label=label, target=str(target))
        try:
            store.write(key, entry, checked=is_library)
        except OSError as error:
            return Reply(key, (entry, is_library), f"in {store.folder}: {error.strerror}")
        return Reply(key, (entry, is_library))
