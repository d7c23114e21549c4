from typing import Any, ClassVar, Unpack

import torch
from torch.optim.optimizer import ParamsT

from .._torch import private
from ..rules.sparse_adam import sparse_adam
from ..runtime import Group, SparseSupport
from .built_in import BuiltIn
from .rule_optimizer import Extras, Number
from .validation import POSITIVE, Ranges, check_pair


class SparseAdam(BuiltIn, torch.optim.SparseAdam):
    """torch.optim.SparseAdam, with the keywords of `RuleOptimizer`.

    It is Adam on the elements that a sparse gradient lists, also with a zero; the others and their
    averages stay. A dense gradient, which torch refuses, lists every element.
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
