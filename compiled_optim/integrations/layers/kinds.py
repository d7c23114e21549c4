"""Finds the parameters that are not the weights of linear maps."""

import math
from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from .names import OFFSET


def embedding_tables(model: nn.Module) -> set[Tensor]:
    found: set[Tensor] = set()
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            found.update(module.parameters())
    return found


def vectors(model: nn.Module, shapes: Mapping[int, Sequence[int] | None]) -> set[Tensor]:
    """Scalars and vectors, including those that are shaped to broadcast, such as `(1, 1, n)`.

    `shapes` gives the true shapes of sharded parameters, by the parameters' ids.
    """
    found: set[Tensor] = set()
    for module in model.modules():
        for name, param in module.named_parameters(recurse=False):
            if name == "weight" and nn.parameter.is_lazy(param):
                continue
            shape = shapes.get(id(param)) or param.size()
            # A convolution's only filter may have such a shape too.
            is_padded = len(shape) > 2 and not hasattr(module, "kernel_size")
            if len(shape) < 2 or (is_padded and math.prod(shape) == max(shape)):
                found.add(param)
    return found


def offsets(model: nn.Module) -> set[Tensor]:
    """Biases and gains, also where they are stacked for each head or expert."""
    return vectors(model, {}) | {
        param
        for module in model.modules()
        for name, param in module.named_parameters(recurse=False)
        if "Norm" in type(module).__name__ or OFFSET.search(name)
    }
