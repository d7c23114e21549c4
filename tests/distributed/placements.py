"""Parameters that are placed on a mesh by hand."""

import torch
from torch import nn
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from tests.distributed.common import mesh, spread
from tests.support import make_params

ROWS = [Shard(0)]

COLUMNS = [Shard(1)]

COPIES = [Replicate()]

# An ordinary tensor, and no DTensor.
PLAIN = None


def place(mesh_shape, tensors, dtype=torch.float64):
    """Whole parameters, and the same ones spread over the mesh."""
    originals = make_params([shape for shape, _ in tensors], dtype)
    params = []
    for original, (_, placements) in zip(originals, tensors, strict=True):
        value = original.detach().clone()
        if placements is not PLAIN:
            value = distribute_tensor(value, mesh(*mesh_shape), placements, src_data_rank=None)
        params.append(nn.Parameter(value))
    return originals, params


def give_grads(params, grads):
    for param, grad in zip(params, grads, strict=True):
        param.grad = spread(grad, param)
