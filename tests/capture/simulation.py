"""Runs capture_step's CUDA branch on a CPU, with a recording of ATen calls as the graph."""

import contextlib
from unittest import mock

import torch
from torch.autograd.graph import get_gradient_edge

from compiled_optim._torch import cuda
from compiled_optim.capture import step
from tests.capture.replay import Recording


class _Graph:
    def __init__(self):
        self.recording, self.has_just_run = Recording(), True

    def replay(self):
        # Unlike capturing, recording does the work, so it stands for the first replay.
        if not self.has_just_run:
            fresh = self.recording.replay()
            # A graph leaves its results at the addresses that they had.
            for func, _, _, result in self.recording.calls:
                is_new = not (func.is_view or func._schema.is_mutable)
                for tensor in result if isinstance(result, tuple) else [result]:
                    if is_new and isinstance(tensor, torch.Tensor):
                        tensor.data.copy_(fresh[id(tensor)])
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
        with target.recording, mock.patch.object(cuda, "is_capturing", lambda device: True):
            yield

    fork_rng = torch.random.fork_rng
    monkeypatch.setattr(torch.random, "fork_rng", lambda devices: fork_rng([]))
    monkeypatch.setattr(step, "_GRAPH_DEVICE", "cpu")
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
