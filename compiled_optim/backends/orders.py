"""Gets built entries from the store, and has the worker build those that are not there."""

import logging
import os
import threading
import time
import warnings
from collections.abc import Collection, Iterable

from .source import Source
from .store import Entry, Store
from .target import Target, build_problem
from .worker import Request, Worker

_PATIENCE = 2.0
_log = logging.getLogger("compiled_optim")


class CompileError(RuntimeError):
    """A kernel cannot be had. Nothing has been written yet."""


class Orders:
    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self._lock = threading.RLock()
        self._worker: Worker | None = None
        self._pending: dict[str, Request] = {}
        # Each with whether it has been checked; or else the reason why there is none.
        self._arrived: dict[str, tuple[Entry, bool] | str] = {}
        self._restarts = 0

    def place(self, key: str, what: Source | str, target: Target, label: str) -> None:
        """This never waits."""
        with self._lock:
            if key in self._pending or isinstance(self._arrived.get(key), tuple):
                return
            self._arrived.pop(key, None)
            store = Store.open()
            for checked in (True, False):
                if entry := store.read(key, checked=checked):
                    self._arrived[key] = entry, checked
                    return
            if problem := build_problem(target):
                self._arrived[key] = problem
                return
            self._pending[key] = Request(key, what, target, store, label)
            self._send(self._pending[key])

    def withdraw(self, keys: Iterable[str]) -> None:
        with self._lock:
            for key in keys:
                if self._pending.pop(key, None):
                    self._send(key)

    def is_known(self, key: str) -> bool:
        return key in self._pending or key in self._arrived

    def have_arrived(self, keys: Collection[str]) -> bool:
        self._receive(0)
        return all(key in self._arrived for key in keys)

    def wait(self, keys: Collection[str] | None = None) -> None:
        """Wait for these, or in silence for everything."""
        announce = time.monotonic() + _PATIENCE if keys else None
        while waiting := [r for key, r in [*self._pending.items()] if keys is None or key in keys]:
            if announce is not None and time.monotonic() > announce:
                announce, (_, _, target, store, label) = None, waiting[0]
                kept = f"; they are kept in {store.folder}" if store.folder else " in each process"
                message = "compiled_optim: building the kernels of %s for %s. This happens once%s."
                _log.warning(message, label, target, kept)
            self._receive(0.1)

    def take(self, key: str) -> tuple[Entry, bool]:
        """An entry that has arrived, and whether it has been checked."""
        found = self._arrived[key]
        if isinstance(found, str):
            raise CompileError(found)
        return found

    def forget(self, key: str) -> None:
        self._arrived.pop(key, None)

    def _send(self, message: Request | str) -> None:
        try:
            self._worker = self._worker or Worker()
            self._worker.connection.send(message)
        except OSError as error:
            self._restart(error)

    def _receive(self, seconds: float) -> None:
        with self._lock:
            try:
                while self._pending and self._worker and self._worker.connection.poll(seconds):
                    # If Ctrl-C comes in the middle of a message, the pipe is of no more use.
                    worker, self._worker = self._worker, None
                    key, entry, problem = worker.connection.recv()
                    self._arrived[key] = (entry, False) if entry else problem
                    self._pending.pop(key, None)
                    self._worker, self._restarts, seconds = worker, 0, 0
                    if entry and problem:
                        cause = problem.split(": ")[1]  # without the file's name, to warn once
                        warnings.warn(f"compiled_optim cannot keep kernels: {cause}", stacklevel=1)
            except (EOFError, OSError) as error:
                self._restart(error)
            if self._pending and self._worker is None:
                self._restart(None)

    def _restart(self, error: Exception | None) -> None:
        """The worker has left for want of work, or was killed."""
        if self._worker:
            self._worker.stop()
        self._worker, self._restarts = None, self._restarts + 1
        if self._restarts > 3:
            problem = f"the process that builds kernels keeps ending ({error!r})"
            self._arrived.update(dict.fromkeys(self._pending, problem))
            self._pending, self._restarts = {}, 0
        for key in list(self._pending):
            if key in self._pending:
                self._send(self._pending[key])


orders = Orders()
