from collections.abc import Mapping
from typing import Any, Literal, Unpack

from torch.optim.optimizer import ParamsT

from compiled_optim.core.built_in import BuiltIn, caution_option
from compiled_optim.core.keywords import Extras, Number
from compiled_optim.core.validation import check_choice, check_pair
from compiled_optim.engine.groups import Group
from compiled_optim.engine.inputs import SparseSupport
from compiled_optim.rules.lamb import lamb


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
    """LAMB (You et al., arXiv:1904.00962), in the form that torch_brain uses for POYO.

        m ← β₁·m + (1−β₁)·g        v ← β₂·v + (1−β₂)·g²
        u = m / (√v + eps) + weight_decay·p
        r = min(‖p‖, clamp_value) / ‖u‖,  or 1 if either is 0
        p ← p − lr·r·u

    Beside `step`, `exp_avg` and `exp_avg_sq`, the state has `weight_norm`, `adam_norm` and
    `trust_ratio` for logging.

    Quirk: there is no bias correction by default. Departures: `debias=True` and an lr of 0 work.

    Args:
        params: Parameters, named parameters or groups.
        lr: The learning rate.
        betas: β₁ and β₂.
        eps: Added to the denominator.
        weight_decay: Adds weight_decay·p to u.
        clamp_value: The largest ‖p‖ that counts in r.
        adam: Leave r out of the step.
        debias: Multiply lr by Adam's √(1−β₂ᵗ)/(1−β₁ᵗ).
        caution: Mask u as in `Adam`. The ratio r is that of the masked update.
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
    """`Lamb` for embedding tables, from torch_brain, whose checkpoints load.

    In a group with `sparse=True`, a row along the last dimension is idle if its gradient is all
    zero. Its weights then stay as they are, with or without decay. With `idle_rows="freeze"`, a
    sparse gradient that lists at most a quarter of a large table's rows costs time for those rows
    only. Under `LARS` or `AGC` it is made dense.

    Quirks: "reset" is the default, and there is no bias correction by default. Departures: sparse
    groups take any rank, with a vector as one row, and sparse COO gradients; `debias=True` and an
    lr of 0 work.

    Args:
        params: Parameters, named parameters or groups.
        lr: The learning rate.
        betas: β₁ and β₂.
        eps: Added to the denominator.
        weight_decay: Adds weight_decay·p to u.
        clamp_value: The largest ‖p‖ that counts in r.
        adam: Leave r out of the step.
        debias: Multiply lr by Adam's √(1−β₂ᵗ)/(1−β₁ᵗ).
        sparse: Leave idle rows alone. It is usually set for one group.
        idle_rows: "reset" sets an idle row's m and v to 0, and the norms cover the whole tensor,
            with those rows' weight_decay·p. "freeze" keeps m and v, and the norms cover only the
            active rows.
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
