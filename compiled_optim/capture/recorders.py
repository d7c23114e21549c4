"""Recording a graph: the one part in which a GPU and a rehearsal on a CPU differ."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from .._torch import parallel
from .rehearsal import Rehearsal

Replay = Callable[[], object]


class Recorder:
    """Rehearses on a CPU."""

    # Why no capture can follow the last warm-up, if none can.
    obstacle: str | None = None

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @contextmanager
    def warming_up(self, params: Iterable[Tensor]) -> Iterator[None]:
        """Run a block for real, where the capture will run."""
        yield

    def record(self, run: Callable[[], Any], generators: Sequence[Any]) -> tuple[Any, Replay]:
        """Have the work of `run` done once. Return its result, and a way to repeat the work."""
        rehearsal = Rehearsal()
        with rehearsal.recording():
            return run(), rehearsal.replay


class CudaRecorder(Recorder):
    """Warms up and captures on the stream on which gradients are accumulated.

    That is the one that was current when a weight's AccumulateGrad node was made. The node lives
    as long as something holds it: DDP, or a loss that still has its graph.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream = torch.cuda.Stream(device)

    @contextmanager
    def warming_up(self, params: Iterable[Tensor]) -> Iterator[None]:
        seen: set[torch.cuda.Stream] = set()
        with torch.cuda.device(self.device), self._beside():
            with torch.inference_mode(False), torch.enable_grad():
                nodes = [get_gradient_edge(p).node for p in params if p.requires_grad and p.is_leaf]
            hooks = [
                node.register_prehook(lambda _: seen.add(torch.cuda.current_stream()))
                for node in nodes
            ]
            try:
                yield
            finally:
                for hook in hooks:
                    hook.remove()
            is_tied = torch.cuda.default_stream() in seen
        if not is_tied:
            self._stream = next(iter(seen - {self._stream}), self._stream)
        self.obstacle = _TIED if is_tied and not parallel.overrides_stale_streams() else None

    def record(self, run: Callable[[], Any], generators: Sequence[Any]) -> tuple[Any, Replay]:
        with torch.cuda.device(self.device):
            graph = torch.cuda.CUDAGraph()
            for generator in generators:
                graph.register_generator_state(generator)
            # Other threads, such as a DataLoader's that pins memory, may go on using CUDA. The
            # outer block restores the stream, which `graph` does not when a capture fails.
            with (
                torch.cuda.stream(self._stream),
                torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"),
            ):
                result = run()
        graph.replay()
        return result, graph.replay

    @contextmanager
    def _beside(self) -> Iterator[None]:
        """Run on our stream, in order with the work of the current one."""
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)


_TIED = (
    "a graph cannot capture gradients that are tied to the default CUDA stream. If the model is "
    "under DDP, build DistributedDataParallel(...) inside "
    "`with torch.cuda.stream(torch.cuda.Stream()):`, with torch.cuda.synchronize() before and "
    "after. Otherwise delete or detach the losses and outputs of earlier forward passes"
)


def recorder_for(device: torch.device, rehearse: bool) -> Recorder | None:
    """None where the work is done without a graph."""
    if device.type == "cuda":
        return CudaRecorder(device)
    return Recorder(device) if rehearse and device.type == "cpu" else None
