"""Finds the weights of a model's linear maps, and how each is stored."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

from .names import INTO_EXPERT, OFFSET, OUT_OF_EXPERT, ROUTER, parent_of

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
RECURRENT_LAYERS = (nn.RNNBase, nn.RNNCellBase)
# The inputs and outputs of a lazy module that has not run yet.
_UNKNOWN = -1


class LayerMatrix(NamedTuple):
    # The path of its module in the model.
    path: str
    weight: Tensor
    inputs: int
    outputs: int
    # How it is stored, as a group's "matrix_view".
    view: str | None = None


def matrix_views(model: nn.Module) -> dict[Tensor, str | None]:
    """The "matrix_view" of every weight whose module tells it, hidden or not."""
    return {matrix.weight: matrix.view for matrix in layer_matrices(model)}


def layer_matrices(model: nn.Module) -> Iterator[LayerMatrix]:
    """The weights of linear maps, in the order in which the model declares them."""
    for path, module in model.named_modules():
        for name, weight in module.named_parameters(recurse=False):
            if matrix := _as_matrix(model, path, module, name, weight):
                yield matrix


def _as_matrix(
    model: nn.Module, path: str, module: nn.Module, name: str, weight: Tensor
) -> LayerMatrix | None:
    is_linear = hasattr(module, "in_features") and hasattr(module, "out_features")
    if nn.parameter.is_lazy(weight):
        if name == "weight" and (is_linear or isinstance(module, CONVOLUTIONS)):
            return LayerMatrix(path, weight, _UNKNOWN, _UNKNOWN, None if is_linear else "filters")
        return None
    if weight.dim() < 2 or OFFSET.search(name):
        return None
    if isinstance(module, CONVOLUTIONS):
        view = "filters" if weight.dim() == 3 else None
        return LayerMatrix(path, weight, module.in_channels, module.out_channels, view)
    if weight.dim() == 3:
        return _as_stack_of_experts(model, path, weight)
    if weight.dim() > 3:
        return None
    rows, columns = weight.shape
    if _is_gpt2_conv1d(module):
        return LayerMatrix(path, weight, inputs=rows, outputs=columns, view="transposed")
    is_linear_weight = is_linear and weight.shape == (module.out_features, module.in_features)
    if is_linear_weight or isinstance(module, (nn.MultiheadAttention, *RECURRENT_LAYERS)):
        return LayerMatrix(path, weight, inputs=columns, outputs=rows)
    return None


def _is_gpt2_conv1d(module: nn.Module) -> bool:
    """Whether it is GPT-2's transposed linear layer, of which FSDP2 makes a subclass."""
    return any(cls.__name__ == "Conv1D" for cls in type(module).__mro__)


def _as_stack_of_experts(model: nn.Module, path: str, weight: Tensor) -> LayerMatrix | None:
    """None unless the weight is such a stack, and it can be told which side is the input."""
    module = model.get_submodule(path)
    if not re.search("expert|moe", f"{path} {type(module).__name__}", re.IGNORECASE):
        return None
    _, rows, columns = weight.shape
    is_transposed = _stores_inputs_first(module, parent_of(model, path))
    if is_transposed:
        return LayerMatrix(path, weight, inputs=rows, outputs=columns, view="transposed_stacks")
    if is_transposed is None and rows != columns:
        return None
    return LayerMatrix(path, weight, inputs=columns, outputs=rows)


def _stores_inputs_first(experts: nn.Module, parent: nn.Module) -> bool | None:
    """Whether each expert's matrix is stored as (inputs, outputs). None if that is not known."""
    declared = getattr(experts, "is_transposed", None)
    if isinstance(declared, bool):
        return declared
    # A router has the shape (experts, width of the model), so it shows which side has that width.
    routers = [param.shape for name, param in parent.named_parameters() if ROUTER.search(name)]
    for name, stack in experts.named_parameters(recurse=False):
        leads_out = bool(OUT_OF_EXPERT.search(name))
        if stack.dim() != 3 or not (leads_out or INTO_EXPERT.search(name)):
            continue
        count, rows, columns = stack.shape
        if rows == columns:
            continue
        if (count, rows) in routers:
            return not leads_out
        if (count, columns) in routers:
            return leads_out
    return None
