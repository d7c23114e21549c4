"""Chooses the stream to warm up and capture on.

A weight's gradient is accumulated on the stream that was current when its AccumulateGrad node was
made. The node lives as long as something holds it: DDP, or a loss that still has its graph.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from .._torch import parallel


@contextmanager
def beside(stream: torch.cuda.Stream) -> Iterator[None]:
    """Run on `stream`, in order with the work of the current one."""
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        torch.cuda.current_stream().wait_stream(stream)


def find_stream(
    run_pass: Callable[[], object], params: Iterable[Tensor], stream: torch.cuda.Stream
) -> torch.cuda.Stream:
    """Run one pass on `stream`, and return the stream on which it accumulated the gradients."""
    seen: set[torch.cuda.Stream] = set()
    with beside(stream), torch.enable_grad():
        nodes = [get_gradient_edge(p).node for p in params if p.requires_grad and p.is_leaf]
        hooks = [n.register_prehook(lambda _: seen.add(torch.cuda.current_stream())) for n in nodes]
        try:
            run_pass()
        finally:
            for hook in hooks:
                hook.remove()
    if torch.cuda.default_stream() not in seen:
        return next(iter(seen - {stream}), stream)
    if parallel.overrides_stale_streams():
        return stream
    raise RuntimeError(
        "capture_step cannot capture gradients that are tied to the default CUDA stream. If the "
        "model is under DDP, build DistributedDataParallel(...) inside "
        "`with torch.cuda.stream(torch.cuda.Stream()):`, with torch.cuda.synchronize() before and "
        "after. Otherwise delete or detach the losses and outputs of earlier forward passes"
    )
