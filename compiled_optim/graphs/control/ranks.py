"""Keeps the ranks of a captured step together.

Warming up runs collectives, and NCCL wants all ranks to replay graphs that they captured together.
So the ranks choose each call's graph jointly, and one rank's new batch shape is new to them all.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from compiled_optim._torch import parallel

# DDP waits for the device to time its first ten passes, and reads each time in the next pass.
_DDP_WARMUP = 11


class Peers:
    """The ranks with which a model exchanges anything. There may be none."""

    def __init__(self, modules: Iterable[nn.Module], params: list[Tensor], group: Any) -> None:
        wrappers = parallel.wrappers_of(params)
        self._ddp = [w for w in wrappers if isinstance(w, DistributedDataParallel)]
        self._sharded: list[Any] = []
        groups = [] if group is None else [group]
        self.exchange_in_every_pass = False
        if parallel.is_initialized():
            meshes = dict.fromkeys(t.device_mesh for t in params if hasattr(t, "device_mesh"))
            self._sharded = _shared([g for mesh in meshes for g in mesh.get_all_groups()])
            norms = [m for m in modules if isinstance(m, nn.SyncBatchNorm)]
            groups += [g for wrapper in wrappers for g in parallel.groups_of(wrapper)]
            groups += self._sharded
            groups += [norm.process_group or dist.group.WORLD for norm in norms]
            # Only DDP can put its exchange off until the last pass.
            can_defer = group is None and not self._sharded and not norms
            can_defer = can_defer and len(self._deferring()) == len(wrappers)
            self.exchange_in_every_pass = bool(_shared(groups)) and not can_defer
        by_members = {tuple(dist.get_process_group_ranks(g)): g for g in _shared(groups)}
        self.groups = list(by_members.values())

    def lowest(self, numbers: list[int]) -> list[int]:
        """The least of each number on all ranks."""
        for group in self.groups:
            by_rank = parallel.gather_on_hosts(numbers, group)
            numbers = [min(column) for column in zip(*by_rank, strict=True)]
        return numbers

    def least_warmup(self, is_first: bool) -> int:
        return _DDP_WARMUP if self._ddp and is_first else 1

    def prepare(self, device: torch.device) -> None:
        """Get ready for a capture."""
        # NCCL connects at the first use of each kind of collective, which a capture forbids.
        # Warming up may take no step, so the kinds that a step uses run here, on scratch.
        for group in _shared(self._sharded + [ddp.process_group for ddp in self._ddp]):
            sent, received = torch.zeros(2, group.size(), device=device)
            dist.all_reduce(sent, group=group)
            dist.all_to_all_single(received, sent, group=group)
            dist.all_gather(list(received.split(1)), sent[:1], group=group)
            dist.reduce_scatter(received[:1], list(sent.split(1)), group=group)
        for ddp in self._ddp:
            parallel.stop_sampling_times(ddp)

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Have DDP leave these passes' gradients for a later one to average."""
        with ExitStack() as stack:
            for ddp in self._deferring():
                stack.enter_context(ddp.no_sync())
            yield

    def _deferring(self) -> list[DistributedDataParallel]:
        # With a static graph, DDP fails if its first pass is under `no_sync`.
        return [ddp for ddp in self._ddp if not ddp.static_graph]


def _shared(groups: list[Any]) -> list[Any]:
    """The distinct groups that have more than one rank."""
    return [group for group in dict.fromkeys(groups) if group.size() > 1]
