"""Runs the CUDA backend on a CPU, with stand-ins for streams and a rehearsal as the graph."""

import contextlib

import torch
from torch.autograd.graph import get_gradient_edge

from compiled_optim._torch import cuda, graphs, modes, private
from compiled_optim.graphs.capture import backends
from compiled_optim.graphs.operations.checks import Checks
from compiled_optim.graphs.operations.interception import intercepting
from compiled_optim.graphs.operations.recording import Recording
from compiled_optim.graphs.operations.script import Script
from compiled_optim.graphs.replay import rehearsal

CPU = torch.device("cpu")


class _UndoableScript(Script):
    def __init__(self, recording):
        super().__init__(CPU, None)
        self._recording, self._saved = recording, []

    def begin(self, operation):
        for tensor in modes.written_by(operation.op, operation.args, operation.kwargs):
            if not self._recording.is_new(tensor):
                with private.without_modes():
                    self._saved.append((tensor.data, tensor.detach().clone()))
        super().begin(operation)

    def undo(self):
        for tensor, saved in reversed(self._saved):
            tensor.copy_(saved)
        self._saved.clear()


class Rehearsal:
    """Stands for a graph of the user's own. Recording also does the work."""

    @contextlib.contextmanager
    def recording(self, checks=None):
        recording = Recording(checks=checks)
        recording.script = self.script = script = _UndoableScript(recording)
        with cuda.rehearsing(script.add_launch), intercepting(recording):
            yield
        script.finish()
        script.add_launch(lambda: None)  # whatever is still alive keeps its place
        self.replay = rehearsal.Rehearsal(script.steps([]), CPU).replay


class _Graph:
    def __init__(self):
        self.rehearsal = Rehearsal()

    def replay(self):
        self.rehearsal.replay()


class _Stream:
    def __init__(self, device=None):
        self.device = device

    def wait_stream(self, other):
        pass


class Streams:
    """Only which stream is current: work on a CPU is in order anyway."""

    def __init__(self):
        self.default = _Stream()
        self.captured = []
        self._stack = [self.default]

    def current(self):
        node = torch._C._current_autograd_node()
        return (node and node.metadata.get("stream")) or self._stack[-1]

    @contextlib.contextmanager
    def using(self, stream):
        self._stack.append(stream)
        try:
            yield
        finally:
            self._stack.pop()

    def tie(self, params):
        """On CUDA, an AccumulateGrad node that is kept alive runs on the stream that made it."""
        for param in params:
            get_gradient_edge(param).node.metadata["stream"] = self.current()


def simulate_graphs(monkeypatch):
    streams = Streams()

    @contextlib.contextmanager
    def graph(target, stream=None, **options):
        streams.captured.append(stream)
        checks = Checks(CPU, must_see_all=False)
        with torch.random.fork_rng([]), target.rehearsal.recording(checks):
            yield
        # A capture does no work. Only what compiled kernels have written stays.
        target.rehearsal.script.undo()
        assert not checks.messages()

    def backend_for(device, rehearse, compile, name):
        return backends.CudaBackend(device, compile, name)

    monkeypatch.setattr(backends, "backend_for", backend_for)
    monkeypatch.setattr(graphs, "private_stream", lambda device, _: _Stream(device))
    monkeypatch.setattr(graphs, "allocating_in", lambda *_: contextlib.nullcontext())
    monkeypatch.setattr(graphs, "compilers_graph_runs", lambda _: None)
    stand_ins = {
        "CUDAGraph": _Graph,
        "graph": graph,
        "Stream": _Stream,
        "stream": streams.using,
        "current_stream": streams.current,
        "default_stream": lambda: streams.default,
        "device": contextlib.nullcontext,
        "is_initialized": lambda: True,
        "is_current_stream_capturing": lambda: False,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    return streams
