"""Reads and writes a weight outside a step, with the bits that its state keeps beside it."""

from collections.abc import Mapping

import torch
from torch import Tensor

from compiled_optim._torch.private import local_shard
from compiled_optim.compiler.precision import CORRECTION, MASTER, corrected, with_correction


def read_exact(param: Tensor, state: Mapping[str, Tensor], least: torch.dtype) -> Tensor:
    """This rank's part of the weight, in a dtype that is at least as wide as `least`."""
    weight = local_shard(param)
    if (master := state.get(MASTER)) is not None:
        master = local_shard(master)
        return torch.where(master.to(weight.dtype) == weight, master, weight)
    if (correction := state.get(CORRECTION)) is not None:
        return corrected(weight.float(), local_shard(correction), weight.dtype)
    return weight.to(torch.promote_types(least, weight.dtype))


def write_exact(param: Tensor, state: Mapping[str, Tensor], values: Tensor) -> None:
    if (master := state.get(MASTER)) is not None:
        local_shard(master).copy_(values)
    elif (correction := state.get(CORRECTION)) is not None:
        values, bits = with_correction(values, param.dtype, 0.5)
        local_shard(correction).copy_(bits)
    local_shard(param).copy_(values)
    torch.autograd.graph.increment_version(param)
