"""Products with a batch of upper triangular matrices, which leave out the blocks of zeros.

torch has no such product. Cut into four panels, a large one takes 5/8 of a full one's arithmetic.
"""

from itertools import pairwise

import torch
from torch import Tensor

# Narrower panels multiply too slowly on a CPU to save any time.
_PANEL = 128


def times(rows: Tensor, upper: Tensor) -> Tensor:
    """rows·U"""
    if len(panels := _panels(upper)) == 1:
        return rows @ upper
    return torch.cat([rows[..., :end] @ upper[:, :end, start:end] for start, end in panels], -1)


def times_transposed(rows: Tensor, upper: Tensor) -> Tensor:
    """rows·Uᵀ"""
    if len(panels := _panels(upper)) == 1:
        return rows @ upper.mT
    parts = [rows[..., start:] @ upper[:, start:end, start:].mT for start, end in panels]
    return torch.cat(parts, -1)


def times_inverse(rows: Tensor, upper: Tensor) -> Tensor:
    """rows·U⁻¹"""
    wide = torch.promote_types(upper.dtype, torch.float32)
    solved = torch.linalg.solve_triangular(upper.to(wide), rows.to(wide), upper=True, left=False)
    return solved.to(upper.dtype)


def subtract_product(upper: Tensor, other: Tensor) -> Tensor:
    """U ← U − V·U, in place, where V is upper triangular too."""
    # From the top, since a row of the product needs only the rows of U from there on.
    for start, end in _panels(upper):
        upper[:, start:end, start:] -= other[:, start:end, start:] @ upper[:, start:, start:]
    return upper


def _panels(upper: Tensor) -> list[tuple[int, int]]:
    """Where each starts and ends. A GPU, which pays for each launch, gets one."""
    size = upper.shape[-1]
    count = min(max(size // _PANEL, 1), 8) if upper.is_cpu else 1
    return list(pairwise(size * index // count for index in range(count + 1)))
