"""Lists the parameters of any optimizer."""

from torch import Tensor
from torch.optim import Optimizer


def params_of(optimizer: Optimizer) -> list[Tensor]:
    params: list[Tensor] = []
    for group in optimizer.param_groups:
        params += group["params"]
    return params
