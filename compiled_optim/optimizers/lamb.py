from collections.abc import Mapping
from typing import Any, Literal, Unpack

from torch.optim.optimizer import ParamsT

from ..rules.lamb import lamb
from ..runtime import Group, SparseSupport
from .built_in import BuiltIn, caution_option
from .rule_optimizer import Extras, Number
from .validation import check_choice, check_pair


class _LambFamily(BuiltIn):
    _optional_keys = ("clamp_value", "weight_norm", "adam_norm", "trust_ratio")

    @classmethod
    def _check_group(cls, group: Group, defaults: Mapping[str, Any], read: bool = False) -> None:
        super()._check_group(group, defaults, read)
        check_choice("idle_rows", group.get("idle_rows", "reset"), ("reset", "freeze"))

    @staticmethod
    def _sparse_support(group: Group) -> SparseSupport:
        if not group.get("sparse"):
            return "refused"
        return "rows" if group.get("idle_rows") == "freeze" else "dense"


class Lamb(_LambFamily):
    """LAMB (You et al., arXiv:1904.00962), with the keywords of `RuleOptimizer`.

        m ← β₁·m + (1−β₁)·g        v ← β₂·v + (1−β₂)·g²
        u = m / (√v + eps) + weight_decay·p
        p ← p − lr·u·min(‖p‖, clamp_value) / ‖u‖

    `adam=True` drops the ratio of norms, and `debias=True` adds Adam's bias correction.
    `caution` keeps only the elements of m that agree with their gradient (arXiv:2411.16085).
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: Number = 1e-6,
        weight_decay: Number = 0,
        clamp_value: Number = 10,
        adam: bool = False,
        debias: bool = False,
        *,
        caution: bool = False,
        **extras: Unpack[Extras],
    ) -> None:
        defaults = _defaults(lr, check_pair(betas), eps, weight_decay, clamp_value, adam, debias)
        super().__init__(params, lamb, defaults | caution_option(caution), **extras)


class SparseLamb(_LambFamily):
    """`Lamb` for embedding tables, as in torch_brain.

    In a group with `sparse=True`, a row whose gradient is all zero is idle and does not move.
    `idle_rows="reset"` zeroes its moments. `"freeze"` keeps them and leaves the row out of the
    norms, so that a sparse gradient costs time only for the rows that it lists.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: Number = 1e-6,
        weight_decay: Number = 0,
        clamp_value: Number = 10,
        adam: bool = False,
        debias: bool = False,
        sparse: bool = False,
        *,
        idle_rows: Literal["reset", "freeze"] = "reset",
        **extras: Unpack[Extras],
    ) -> None:
        defaults = _defaults(lr, check_pair(betas), eps, weight_decay, clamp_value, adam, debias)
        super().__init__(params, lamb, dict(defaults, sparse=sparse, idle_rows=idle_rows), **extras)


def _defaults(*values: Any) -> dict[str, Any]:
    names = ("lr", "betas", "eps", "weight_decay", "clamp_value", "adam", "debias")
    return dict(zip(names, values, strict=True))
