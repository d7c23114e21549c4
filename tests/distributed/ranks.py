"""Two gloo processes on loopback that stay up and run whatever functions the tests send them."""

import contextlib
import multiprocessing
import os
import pickle
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

WORLD = 2
# Long enough to start torch and compile on a busy machine.
TIMEOUT = 120
# A rank that has failed may have left the other waiting in a collective.
TIMEOUT_AFTER_FAILURE = 3

# The marks of a module that uses the ranks. One worker starts them, and runs all such tests.
ON_RANKS = [pytest.mark.slow, pytest.mark.xdist_group("distributed")]


class Ranks:
    """The processes start with the first call, and anew after a failure."""

    def __init__(self, directory, world=WORLD):
        self._directory = directory
        self._world = world
        self._processes = []
        self._pipes = []

    def run(self, function, *args, **kwargs):
        """Call a module-level function on all ranks, and return their results in rank order."""
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send_bytes(pickle.dumps((function, args, kwargs)))
        try:
            return self._results()
        except BaseException:
            self.stop()
            raise

    def _results(self):
        results = [None] * self._world
        failures = []
        waiting = {pipe: rank for rank, pipe in enumerate(self._pipes)}
        while waiting:
            ready = wait(list(waiting), TIMEOUT_AFTER_FAILURE if failures else TIMEOUT)
            if not ready:
                failures += [f"rank {rank} gave no answer" for rank in waiting.values()]
                break
            rank = waiting.pop(ready[0])
            results[rank], error = _receive(ready[0])
            if error:
                failures.append(f"rank {rank}: {error}")
        if failures:
            pytest.fail("\n".join(failures), pytrace=False)
        return results

    def stop(self):
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
        self._processes.clear()
        self._pipes.clear()

    def _start(self):
        context = multiprocessing.get_context("spawn")
        store = Path(tempfile.mkdtemp(dir=self._directory), "store")
        for rank in range(self._world):
            ours, theirs = context.Pipe()
            process = context.Process(
                target=_serve, args=(rank, self._world, store, theirs), daemon=True
            )
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)


def _receive(pipe):
    """A result and an error, of which one is None."""
    try:
        return pickle.loads(pipe.recv_bytes())
    except (EOFError, ConnectionError):
        return None, "the process died"


def _serve(rank, world, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo",
        store=dist.FileStore(str(store), world),
        rank=rank,
        world_size=world,
        timeout=timedelta(seconds=TIMEOUT),
    )
    with contextlib.suppress(EOFError):
        while message := pipe.recv_bytes():
            try:
                function, args, kwargs = pickle.loads(message)
                reply = pickle.dumps((function(*args, **kwargs), None))
            except BaseException:  # pytest's failures are not Exceptions
                reply = pickle.dumps((None, traceback.format_exc()))
            pipe.send_bytes(reply)
