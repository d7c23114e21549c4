"""Lists the parameters of an optimizer, and selects some of a model's."""

from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from compiled_optim.engine.groups import params_in

# A parameter, a module, the name of either with * standing for anything, or a list of these.
Selection = Any


def params_of(optimizer: Optimizer) -> list[Tensor]:
    return params_in(optimizer.param_groups)


def select_params(model: nn.Module, selection: Selection) -> set[Tensor]:
    """The parameters of `model` that `selection` names. It is an error if there are none."""
    if isinstance(selection, list | tuple | set):
        return {param for each in selection for param in select_params(model, each)}
    found: set[Tensor]
    if isinstance(selection, str):
        found = {
            param
            for name, param in model.named_parameters(remove_duplicate=False)
            if fnmatchcase(name, selection) or fnmatchcase(name, f"{selection}.*")
        }
    elif isinstance(selection, nn.Module | Tensor):
        found = {selection} if isinstance(selection, Tensor) else set(selection.parameters())
        found &= set(model.parameters())
    else:
        raise TypeError(f"tensors are chosen by parameter, module or name, not by {selection!r}")
    if not found:
        described = selection if isinstance(selection, str) else type(selection)
        raise ValueError(f"{type(model).__name__} has no parameter that matches {described!r}")
    return found
