"""Contenders that replay a CUDA graph."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .shapes import Workload
from .timing import Action, Contender


class _Replay:
    def __init__(self, step: Action) -> None:
        self.step = step  # the graph writes to the optimizer's memory, so keep that alive
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                step()
        torch.cuda.current_stream().wait_stream(side)
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, stream=side):
            step()

    def __call__(self) -> None:
        self.graph.replay()


def replaying(step: Action, params: Sequence[Tensor], workload: Workload) -> Contender:
    """Capture `step` on static gradients, which are refilled before each replay."""
    workload.give_gradients(params)
    with torch.cuda.device(workload.device):
        replay = _Replay(step)
    return Contender(replay, lambda: workload.refill_gradients(params), device_time=True)
