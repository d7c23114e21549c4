"""What torch does not offer of CUDA graphs: streams that nobody else has, and a graph's pool."""

import sys
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from . import cuda

_idle_streams: defaultdict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


def private_stream(device: torch.device, owner: object) -> torch.cuda.Stream:
    """A stream that is `owner`'s alone for as long as that lives.

    cuBLAS has one workspace for each stream, and destroying a graph frees that of its stream. So
    no two graphs may share one, as they would with the 32 streams of torch's pool.
    """
    idle = _idle_streams[device]
    stream = idle.pop() if idle else cuda.new_stream(device)
    weakref.finalize(owner, idle.append, stream)
    return stream


@contextmanager
def allocating_in(graph: torch.cuda.CUDAGraph, device: torch.device) -> Iterator[None]:
    """Have this thread's new tensors use the memory that is idle between a graph's replays."""
    index = device.index
    pool = graph.pool()
    torch._C._cuda_beginAllocateCurrentThreadToPool(index, pool)
    try:
        yield
    finally:
        torch._C._cuda_endAllocateToPool(index, pool)
        torch._C._cuda_releasePool(index, pool)


def compilers_graph_runs(device: torch.device) -> object:
    """A value that changes whenever `mode="reduce-overhead"` has run graphs of its own."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    manager = trees and trees.get_manager(device.index, create_if_none_exists=False)
    return manager.current_gen if manager else None


def revive(weak_storage: object) -> torch.UntypedStorage | None:
    return torch.UntypedStorage._new_with_weak_ptr(weak_storage.cdata)  # type: ignore[attr-defined,no-any-return]
