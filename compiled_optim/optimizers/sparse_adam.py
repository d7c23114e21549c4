from typing import Any, ClassVar, Unpack

import torch
from torch.optim.optimizer import ParamsT

from compiled_optim._torch import private
from compiled_optim.core.built_in import BuiltIn
from compiled_optim.core.keywords import Extras, Number
from compiled_optim.core.validation import POSITIVE, Ranges, check_pair
from compiled_optim.engine.groups import Group
from compiled_optim.engine.inputs import SparseSupport
from compiled_optim.rules.sparse_adam import sparse_adam


class SparseAdam(BuiltIn, torch.optim.SparseAdam):
    """torch.optim.SparseAdam: Adam (Kingma and Ba, arXiv:1412.6980) on the listed elements.

    It updates `Adam`'s m and v, and p, only where a sparse COO gradient lists them, also with a
    zero. t counts the whole tensor's updates.

        p ← p − lr·√(1−β₂ᵗ)/(1−β₁ᵗ)·m / (√v + eps)

    Departure: it also takes a dense gradient, which lists every element, so one optimizer can hold
    the whole model. `step` is a tensor in `state`, and torch's integer in a checkpoint.

    Args:
        params: Parameters, named parameters or groups.
        lr: The learning rate.
        betas: β₁ and β₂.
        eps: Added to the denominator.
        maximize: Ascend the gradient.
    """

    _ranges: ClassVar[Ranges] = {"eps": POSITIVE}

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: Number = 1e-8,
        maximize: bool = False,
        **extras: Unpack[Extras],
    ) -> None:
        defaults = dict(lr=lr, betas=check_pair(betas), eps=eps, maximize=maximize)
        super().__init__(params, sparse_adam, defaults, **extras)

    @private.untraced
    def state_dict(self) -> dict[str, Any]:
        """The state in torch's form, where `step` is an int."""
        with self.register_state_dict_post_hook(_with_integer_steps, prepend=True):
            return super().state_dict()

    @staticmethod
    def _sparse_support(group: Group) -> SparseSupport:
        return "rows"


def _with_integer_steps(optimizer: Any, saved: dict[str, Any]) -> None:
    for key, entry in saved["state"].items():
        if isinstance(key, int) and "step" in entry:
            saved["state"][key] = entry | {"step": int(entry["step"])}
