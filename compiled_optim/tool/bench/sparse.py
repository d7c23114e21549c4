"""Sparse gradients, for the optimizers that take no others."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .shapes import Workload, drop_gradients
from .timing import Action, Contender


def listed_rows(spec: Tensor) -> int:
    return math.ceil(len(spec) / 10)


def sparse_stepping(step: Action, params: Sequence[Tensor], workload: Workload) -> Contender:
    """Each gradient lists another tenth of the rows, unsorted, as an embedding's does."""
    generator = torch.Generator().manual_seed(0)

    def give_gradients() -> None:
        for param, dense in zip(params, workload.gradients, strict=True):
            count = listed_rows(param)
            rows = torch.randperm(len(param), generator=generator)[None, :count].to(param.device)
            param.grad = torch.sparse_coo_tensor(
                rows, dense[:count].clone(), param.shape, check_invariants=False
            )

    return Contender(step, give_gradients, lambda: drop_gradients(params))
