"""A CUDA graph on a stream of its own."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch

from compiled_optim._torch import graphs, modes
from compiled_optim.graphs.operations.recording import Recording


class CudaGraph:
    def __init__(self, device: torch.device, generators: Iterable[torch.Generator]) -> None:
        self._device = device
        with torch.cuda.device(device):
            self._graph = torch.cuda.CUDAGraph()
            for generator in generators:
                if generator.device.type == "cuda":
                    self._graph.register_generator_state(generator)
        self._stream = graphs.private_stream(device, self._graph)
        self.replay: Callable[[], object] = self._graph.replay

    @contextmanager
    def capturing(self) -> Iterator[None]:
        # Other threads, such as a DataLoader's that pins memory, may go on using CUDA. The outer
        # block restores the stream, which `graph` does not when a capture fails.
        capture = torch.cuda.graph(
            self._graph, stream=self._stream, capture_error_mode="thread_local"
        )
        with on_stream(self._stream), modes.without_collector(), capture:
            yield

    @contextmanager
    def auditing(self, recording: Recording) -> Iterator[None]:
        try:
            with on_stream(self._stream), graphs.allocating_in(self._graph, self._device):
                yield
        finally:
            # What the call has left must move out of the memory that the next replay overwrites.
            for memory in recording.survivors().values():
                storage = graphs.revive(memory.weak)
                if storage is not None and storage.device == self._device:
                    storage.resize_(storage.nbytes())


@contextmanager
def on_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """Run on this stream, in order with the work of the current one."""
    with torch.cuda.device(stream.device), warnings.catch_warnings():
        # A node from an earlier call is on another of our streams, which a capture joins.
        warnings.filterwarnings("ignore", "The AccumulateGrad node's stream does not match")
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream):
                yield
        finally:
            torch.cuda.current_stream().wait_stream(stream)
