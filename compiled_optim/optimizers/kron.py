from collections.abc import Mapping
from numbers import Integral
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from compiled_optim.core.built_in import BuiltIn
from compiled_optim.core.corrected_decay import peak_lr
from compiled_optim.core.keywords import Number
from compiled_optim.core.validation import (
    FRACTION,
    NON_NEGATIVE,
    POSITIVE,
    Ranges,
    check_choice,
    plain,
)
from compiled_optim.engine.groups import Group
from compiled_optim.rules.kron import MEMORY_SAVE_MODES, kron
from compiled_optim.rules.kron_schedule import Probability

_DTYPES = (None, torch.bfloat16, torch.float16, torch.float32, torch.float64)
_INTEGERS = ("max_size_triangular", "min_ndim_triangular", "flatten_start_dim", "flatten_end_dim")
_PROBABILITY = "preconditioner_update_probability"


class Kron(BuiltIn):
    """PSGD (Li, arXiv:1512.04202) with Kronecker factors, with the arguments of timm's Kron.

    It whitens the momentum by one triangular or diagonal factor Qᵢ for each dimension of a weight.
    With V normal noise, and Xᵢ a tensor X unfolded with dimension i as its rows:

        m ← momentum·m + (1−momentum)·g        G = m / (1−momentumᵗ)
        A = G with Qᵢ along each dimension        B = V with Qᵢ⁻ᵀ along each
        Qᵢ ← Qᵢ − precond_lr·triu(Aᵢ·Aᵢᵀ − Bᵢ·Bᵢᵀ)·Qᵢ / ‖Aᵢ·Aᵢᵀ + Bᵢ·Bᵢᵀ‖₂, in some steps
        u = G with Qᵢᵀ·Qᵢ along each dimension, scaled down to a root mean square of at most 1.1
        p ← p − lr·(u + weight_decay·p)

    The spectral norm is estimated from below. The noise follows `seed`, and not torch's generator,
    so runs agree with timm's in their loss and not in their weights. The state is `step`,
    `momentum_buffer` and `Q_i`; timm's checkpoints do not load. A graph replays the steps that have
    no fit, or all steps if the probability is the number 1.

    Beside its shared meaning, `flatten=True` has timm's: the dimensions from `flatten_start_dim` to
    `flatten_end_dim` get one factor together. It holds for all groups.

    Args:
        params: Parameters, named parameters or groups.
        lr: The learning rate.
        momentum: The rate of the average m.
        weight_decay: Adds weight_decay·p to the update.
        preconditioner_update_probability: The share of the steps in which the factors are fitted,
            or a function from a tensor's count of updates to that share. None means 1 for 500
            updates, and then less and less, down to 0.03 after about 4,000.
        max_size_triangular: A longer dimension gets a diagonal factor.
        min_ndim_triangular: A weight with fewer dimensions gets only diagonal factors.
        memory_save_mode: "one_diag" makes the longest dimension's factor diagonal, and
            "smart_one_diag" does so unless another is as long. "all_diag" makes all diagonal.
        momentum_into_precond_update: With False, the factors are fitted to g in the place of G.
        precond_lr: The size of a fit's step.
        precond_init_scale: What the product of the factors starts as, times the identity.
        mu_dtype: That of m. None follows `state_bits` and the weight.
        precond_dtype: That of the factors and their products. None means float32, also for 16-bit
            weights, or float64 for such weights.
        decoupled_decay: Shrink the weight before the update, which gives the same but for rounding.
        corrected_weight_decay: With `decoupled_decay`, decay by lr² over the constructor's lr in
            the place of lr (Defazio, arXiv:2506.02285).
        flatten_start_dim: The first of the dimensions that `flatten=True` joins.
        flatten_end_dim: The last of them.
        stochastic_weight_decay: Multiply each update's decay by a uniform number from 0 to 2.
        deterministic: Changes nothing: runs always repeat and resume exactly.
    """

    _ranges: ClassVar[Ranges] = {
        "momentum": FRACTION,
        "precond_lr": NON_NEGATIVE,
        "precond_init_scale": POSITIVE,
    }

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        momentum: Number = 0.9,
        weight_decay: Number = 0.0,
        preconditioner_update_probability: Probability = None,
        max_size_triangular: int = 2048,
        min_ndim_triangular: int = 2,
        memory_save_mode: Literal["one_diag", "smart_one_diag", "all_diag"] | None = None,
        momentum_into_precond_update: bool = True,
        precond_lr: Number = 0.1,
        precond_init_scale: float = 1.0,
        mu_dtype: torch.dtype | None = None,
        precond_dtype: torch.dtype | None = None,
        decoupled_decay: bool = False,
        corrected_weight_decay: bool = False,
        flatten: bool | None = None,
        flatten_start_dim: int = 2,
        flatten_end_dim: int = -1,
        stochastic_weight_decay: bool = False,
        deterministic: bool = False,
        **extras: Any,  # `Extras`, which a type checker would not let repeat `flatten`
    ) -> None:
        defaults = dict(
            lr=lr,
            momentum=momentum,
            weight_decay=weight_decay,
            preconditioner_update_probability=preconditioner_update_probability,
            max_size_triangular=max_size_triangular,
            min_ndim_triangular=min_ndim_triangular,
            memory_save_mode=memory_save_mode,
            momentum_into_precond_update=momentum_into_precond_update,
            precond_lr=precond_lr,
            precond_init_scale=precond_init_scale,
            mu_dtype=mu_dtype,
            precond_dtype=precond_dtype,
            decoupled_decay=decoupled_decay,
            corrected_weight_decay=corrected_weight_decay,
            max_lr_snapshot=peak_lr(lr, corrected_weight_decay),
            flatten=flatten,
            flatten_start_dim=flatten_start_dim,
            flatten_end_dim=flatten_end_dim,
            stochastic_weight_decay=stochastic_weight_decay,
        )
        super().__init__(params, kron, defaults, flatten=flatten, **extras)

    @classmethod
    def _check_group(cls, group: Group, defaults: Mapping[str, Any], read: bool = False) -> None:
        # Any group may have None or a function for it, whatever the constructor got.
        super()._check_group(group, {**defaults, _PROBABILITY: None}, read)
        for name in (_PROBABILITY, "precond_init_scale"):
            if isinstance(group[name], Tensor):
                raise TypeError(f"{name} must be a float, not a tensor")
        if not (group[_PROBABILITY] is None or callable(group[_PROBABILITY])):
            POSITIVE.check(_PROBABILITY, group[_PROBABILITY])
        check_choice("memory_save_mode", group["memory_save_mode"], MEMORY_SAVE_MODES)
        for name in ("mu_dtype", "precond_dtype"):
            check_choice(name, group[name], _DTYPES)
        for name in _INTEGERS:
            if not isinstance(plain(group[name]), Integral):
                raise ValueError(f"{name} must be an integer, not {group[name]!r}")
