"""Gets built entries from the store, and has the worker build those that are not there."""

import logging
import os
import threading
import time
from collections.abc import Collection, Iterable

from .store import Entry, Store, warn_once
from .target import Target, build_problem
from .worker import Buildable, Request, Worker

_ANNOUNCE_AFTER_SECONDS = 2.0
_ATTEMPTS = 3
_log = logging.getLogger("compiled_optim")


class CompileError(RuntimeError):
    """A kernel cannot be had. Nothing has been written yet."""


class BuildQueue:
    """The builds that this process waits for. It starts a worker when needed, and again if lost."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.RLock()
        self._pending: dict[str, Request] = {}
        # Each with whether it has been checked; or else the reason why there is none.
        self._arrived: dict[str, tuple[Entry, bool] | str] = {}
        self._worker: Worker | None = None
        # The keys that the worker has been asked for, and whether it has ever answered.
        self._sent: set[str] = set()
        self._has_answered = False
        self._losses = 0
        self._in_background = False

    def set_background(self, in_background: bool) -> None:
        """Say whether training goes on meanwhile, so that a new worker should give way to it."""
        self._in_background = in_background

    def submit(self, key: str, what: Buildable, target: Target, label: str) -> None:
        """This never waits. It raises CompileError where nothing can be built."""
        with self._lock:
            if self.is_known(key):
                return
            store = Store.open()
            if found := store.find(key):
                self._arrived[key] = found
            elif problem := build_problem(target):
                raise CompileError(problem)
            else:
                self._pending[key] = Request(key, what, target, store, label)
                self._catch_up()

    def cancel(self, keys: Iterable[str]) -> None:
        with self._lock:
            for key in keys:
                self._pending.pop(key, None)
            if not (self._pending or self._has_answered):
                self._dismiss()
            self._catch_up()

    def is_known(self, key: str) -> bool:
        return key in self._pending or key in self._arrived

    def are_ready(self, keys: Collection[str]) -> bool:
        self._catch_up()
        return all(key in self._arrived for key in keys)

    def wait(self, keys: Collection[str] | None = None) -> bool:
        """Wait for these, or in silence for everything. False if another thread cancelled one."""
        announce_at = time.monotonic() + _ANNOUNCE_AFTER_SECONDS if keys else None
        while waiting := self._pending_among(keys):
            self._hurry()
            if announce_at is not None and time.monotonic() > announce_at:
                _announce(waiting[0])
                announce_at = None
            time.sleep(0.02)
            self._catch_up()
        return self.are_ready(keys or ())

    def take(self, key: str) -> tuple[Entry, bool]:
        """An entry that has arrived, and whether it has been checked."""
        with self._lock:
            found = self._arrived[key]
            if isinstance(found, str):
                # Whoever asks next gets a new attempt.
                self._arrived = {k: v for k, v in self._arrived.items() if not isinstance(v, str)}
                raise CompileError(found)
            return found

    def forget(self, key: str) -> None:
        self._arrived.pop(key, None)

    def _pending_among(self, keys: Collection[str] | None) -> list[Request]:
        pending = list(self._pending.items())  # a copy, since another thread may change it
        return [request for key, request in pending if keys is None or key in keys]

    def _hurry(self) -> None:
        """Dismiss a worker of low priority. It could starve, and only root may raise that again."""
        with self._lock:
            self._in_background = False
            if self._worker and self._worker.gives_way:
                self._dismiss()

    def _catch_up(self) -> None:
        """Exchange messages with the worker, and replace the worker if that fails."""
        with self._lock:
            while self._pending or self._sent:
                try:
                    unkept = self._exchange()
                except BaseException as error:
                    # It has left for want of work or was killed, or Ctrl-C has cut a message short.
                    self._dismiss()
                    if not isinstance(error, Exception):
                        raise
                    self._losses += 1
                    if self._losses > _ATTEMPTS:
                        problem = f"the process that builds kernels keeps ending ({error!r})"
                        self._arrived.update(dict.fromkeys(self._pending, problem))
                        self._pending = {}
                        self._losses = 0
                else:
                    if unkept:
                        warn_once(f"compiled_optim cannot keep its kernels {unkept}")
                    return

    def _exchange(self) -> str | None:
        """Take the worker's replies, and tell it of all changes. Return why any was not kept."""
        self._worker = self._worker or Worker(self._in_background)
        connection = self._worker.connection
        unkept = None
        while self._sent and connection.poll():
            key, result, why_not_kept = connection.recv()
            if key in self._pending:
                self._arrived[key] = result
                unkept = unkept or why_not_kept
                del self._pending[key]
            self._sent.discard(key)
            self._has_answered = True
            self._losses = 0
        for key in self._sent - self._pending.keys():
            connection.send(key)
        for key, request in self._pending.items():
            if key not in self._sent:
                connection.send(request)
        self._sent = set(self._pending)
        return unkept

    def _dismiss(self) -> None:
        worker = self._worker
        self._worker = None
        self._sent = set()
        self._has_answered = False
        if worker:
            worker.connection.close()


def _announce(request: Request) -> None:
    folder = request.store.folder
    kept = f"; they are kept in {folder}" if folder else " in each process"
    message = "compiled_optim: building the kernels of %s for %s. This happens once%s."
    _log.warning(message, request.label, request.target, kept)


build_queue = BuildQueue()
if os.name == "posix":
    os.register_at_fork(after_in_child=build_queue.reset)
