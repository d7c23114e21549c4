"""The gradients of a step, as Python reads them."""

from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor

from .arrangement import program_for
from .inputs import Algorithm, StepInputs
from .storage.slot import parameter_name

_get_grad = attrgetter("grad")


class Gradients(NamedTuple):
    # By the parameter's index, and only those that there are.
    tensors: dict[int, Tensor]
    sparse: Sequence[int] = ()
    # Whether more of this step's gradients are still to come.
    is_partial: bool = False


def read_gradients(algorithm: Algorithm, inputs: StepInputs, params: list[Tensor]) -> Gradients:
    found = {index: grad for index, grad in enumerate(map(_get_grad, params)) if grad is not None}
    return check_layouts(algorithm, inputs, found)


def check_layouts(algorithm: Algorithm, inputs: StepInputs, grads: dict[int, Tensor]) -> Gradients:
    """Refuse the sparse gradients that the rule cannot take."""
    sparse = [index for index, grad in grads.items() if grad.layout is not torch.strided]
    places = inputs.places() if sparse else []
    for param_index in sparse:
        grad, (index, place) = grads[param_index], places[param_index]
        group = inputs.groups[index]
        if not grad.is_sparse or (
            algorithm.sparse_support(group) == "refused"
            and not program_for(algorithm, inputs, group, group["params"][place]).reads_listing
        ):
            raise RuntimeError(
                f"{parameter_name(group, index, place)} has a sparse gradient ({grad.layout}), "
                f"which {algorithm.name} does not support{algorithm.sparse_advice}"
            )
    return Gradients(grads, sparse)
