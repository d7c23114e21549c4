"""Runs capture_step's CUDA branch on a CPU, with a recording of ATen calls as the graph."""

import contextlib
from unittest import mock

import torch

from compiled_optim import capture
from compiled_optim._torch import cuda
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


def simulate_graphs(monkeypatch):
    @contextlib.contextmanager
    def graph(target, **options):
        with target.recording, mock.patch.object(cuda, "is_capturing", lambda device: True):
            yield

    fork_rng = torch.random.fork_rng
    monkeypatch.setattr(torch.random, "fork_rng", lambda devices: fork_rng([]))
    monkeypatch.setattr(capture, "_GRAPH_DEVICE", "cpu")
    monkeypatch.setattr(torch.cuda, "CUDAGraph", _Graph)
    monkeypatch.setattr(torch.cuda, "graph", graph)
    for name in ("Stream", "current_stream", "stream", "device"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    for name in ("stream", "device"):
        getattr(torch.cuda, name).return_value.__exit__.return_value = False
