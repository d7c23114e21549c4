"""Runs the CUDA recorder on a CPU, with stand-ins for streams and a rehearsal as the graph."""

import contextlib

import torch
from torch.autograd.graph import get_gradient_edge

from compiled_optim.capture import recorders
from compiled_optim.capture.rehearsal import Rehearsal
from compiled_optim.capture.trial import Trial


class _Graph:
    def __init__(self):
        self.rehearsal, self.has_just_run = Rehearsal(), True

    def replay(self):
        # Unlike capturing, recording does the work, so it stands for the first replay.
        if not self.has_just_run:
            self.rehearsal.replay()
        self.has_just_run = False


class _Stream:
    def __init__(self, device=None):
        pass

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
        trial = Trial(torch.device("cpu"))
        with target.rehearsal.recording(), trial.noting_all():
            yield
        assert trial.obstacle is None, trial.obstacle

    monkeypatch.setattr(recorders, "recorder_for", lambda device, _: recorders.CudaRecorder(device))
    stand_ins = {
        "CUDAGraph": _Graph,
        "graph": graph,
        "Stream": _Stream,
        "stream": streams.using,
        "current_stream": streams.current,
        "default_stream": lambda: streams.default,
        "device": contextlib.nullcontext,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    return streams
