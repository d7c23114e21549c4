"""The few operations that the engine adds to a rule's own inside a kernel."""

import torch
from torch import Tensor


def pick(values: Tensor, index: Tensor) -> Tensor:
    """`values[index]`, without the code for negative indices that Inductor would loop over."""
    return values.gather(0, index.long())


def spread(per_tensor: Tensor, owner: Tensor) -> Tensor:
    """Each tile's value, ready to broadcast."""
    return pick(per_tensor, owner)[:, None, None, None]


def block_sums(value: Tensor, valid: Tensor) -> Tensor:
    """The sum of each flat tile without its padding, in which a rule may compute anything."""
    lane = torch.arange(value.shape[3], dtype=torch.int32, device=value.device)
    return torch.where(lane < valid[:, None, None, None], value, 0.0).sum((1, 2, 3))


def tile_sums(value: Tensor) -> Tensor:
    return value.sum((1, 2, 3))


def group_sums(per_tensor: Tensor, group: Tensor, like: Tensor) -> Tensor:
    """Sums by group, in a fixed order: `index_add` would use atomics."""
    groups = torch.arange(like.shape[0], device=like.device)
    return torch.where(group == groups[:, None], per_tensor, 0.0).sum(1)


def positions(start: Tensor, like: Tensor) -> Tensor:
    """Each element's place in its tensor's memory."""
    _, rows, middle, last = like.shape
    within = torch.arange(rows * middle * last, dtype=torch.int32, device=like.device)
    return start[:, None, None, None] + within.view(rows, middle, last)
