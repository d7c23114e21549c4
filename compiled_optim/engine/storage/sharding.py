"""Parameters that are DTensors: their local parts, and the collectives that complete their sums."""

import math
from collections.abc import Sequence
from itertools import compress
from operator import attrgetter
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from compiled_optim._torch import private
from compiled_optim.compiler.lowering import Stage
from compiled_optim.compiler.operands import Role
from compiled_optim.compiler.program import Program


def is_distributed(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")


class Sharding(NamedTuple):
    mesh: Any
    # The mesh dimensions along which ranks hold different elements.
    split: tuple[int, ...]

    def join_shards(self, totals: Tensor, is_max: bool) -> None:
        for dim in self.split:
            self._all_reduce(totals, dist.ReduceOp.MAX if is_max else dist.ReduceOp.SUM, dim)

    def join_columns(self, slots: Sequence[Any], statuses: bytes, stage: Stage) -> None:
        """Complete a stage's sums over columns. A rank with an empty shard computes nothing, so it
        gets the columns' new state from the first rank."""
        present = sorted(compress(slots, statuses), key=attrgetter("param_index"))
        is_first = not any(map(self.mesh.get_local_rank, self.split))
        ranks = math.prod(map(self.mesh.size, self.split))
        for ref in (ref for ref, _ in stage.outputs if ref.unit == "column" and self.split):
            is_max = ref.role is Role.SUM and stage.is_max
            if ref.role is Role.SUM:
                parts = [(slot.buffers[ref], slot.numel) for slot in present]
            elif ref.role is Role.STATE:
                short = (slot for slot in present if len(slot.param) < ranks**2)
                parts = [(slot.buffers[ref], is_first) for slot in short]
            else:
                continue
            if parts:
                for buffer in (buffer for buffer, counts in parts if not counts):
                    buffer.fill_(-math.inf if is_max else 0)
                flat = [buffer.as_strided([buffer.numel()], [1]) for buffer, _ in parts]
                self.join_shards(joined := torch.cat(flat), is_max)
                private.copy_each(flat, joined.split([*map(len, flat)]))

    def agree_across_replicas(self, values: Tensor) -> None:
        for dim in range(self.mesh.ndim):
            if dim not in self.split and self.mesh.size(dim) > 1:
                self._all_reduce(values, dist.ReduceOp.MAX, dim)

    def _all_reduce(self, values: Tensor, op: Any, dim: int) -> None:
        # Offloaded shards are on the CPU, where the backend of a CUDA mesh cannot reach them.
        sent = values.to(self.mesh.device_type) if values.is_cpu else values
        dist.all_reduce(sent, op, group=self.mesh.get_group(dim))
        if sent is not values:
            values.copy_(sent)


def sharding_of(param: Any, program: Program, name: str) -> Sharding | None:
    if not is_distributed(param):
        return None
    split, form = [], program.form
    for mesh_dim, placement in enumerate(param.placements):
        if placement.is_replicate() or param.device_mesh.size(mesh_dim) == 1:
            continue
        if placement.is_partial():
            raise ValueError(f"{name} has the placement {placement!r}, which cannot be updated")
        # Of all sums, only those over whole tensors and over columns are completed across ranks.
        if placement.dim in form.reduced_dims(param.ndim) or (form.columns and placement.dim):
            units = " and ".join(f"{unit}s" for unit in sorted(form.units))
            raise ValueError(
                f"{name} has the placement {placement!r}, but this optimizer sums over its "
                f"{units}, which must each lie on one rank"
                + "; state_bits=16 needs no such sums"
                * bool(program.coded)
            )
        split.append(mesh_dim)
    return Sharding(param.device_mesh, tuple(split))


def local_part(value: Any, param: Any) -> Tensor:
    """This rank's part of a tensor that has the parameter's whole size wherever that is split."""
    if not is_distributed(param):
        return value.full_tensor() if is_distributed(value) else value
    if not is_distributed(value):
        from torch.distributed.tensor import distribute_tensor

        value = distribute_tensor(value, param.device_mesh, param.placements, src_data_rank=None)
    if value.placements != param.placements:
        # Kernels read raw memory, so the result may not stay a pending collective.
        return value.redistribute(placements=param.placements).to_local().clone()
    return private.local_shard(value)


def distribute_like(local: Tensor, param: Any, shape: Sequence[int]) -> Tensor:
    return private.wrap_shard(local, param, shape) if is_distributed(param) else local
