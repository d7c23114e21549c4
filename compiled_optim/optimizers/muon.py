from collections.abc import Mapping
from numbers import Integral
from typing import Any, ClassVar, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..rules.muon import NS_COEFFICIENTS, NS_EPS, NS_STEPS, muon
from ..runtime import Group, parameter_name
from .built_in import BuiltIn
from .rule_optimizer import Extras, Number
from .validation import ANY, Ranges, check_choice, check_options, plain

_ADAMW = {"betas": (0.9, 0.95), "decoupled_weight_decay": True}


class Muon(BuiltIn, torch.optim.Muon):
    """torch.optim.Muon (Jordan et al., 2024), with the keywords of `RuleOptimizer`.

        m ← momentum·m + (1−momentum)·g        u = m, or with `nesterov` one such step further
        p ← p·(1 − lr·weight_decay) − lr·√max(1, rows/columns)·orthogonalize(u)

    A group with `use_muon=False` is stepped by AdamW, with its own `lr`, `betas` (0.9 and 0.95
    unless given), `eps` and `weight_decay`. A 3-D weight is a stack of matrices, and one of a
    higher rank is `(out, everything else)`. `ns_dtype` is the iteration's: by default bfloat16, but
    float32 on a CPU without AVX512-BF16.
    """

    _ranges: ClassVar[Ranges] = {"ns_coefficients": [ANY] * 3}

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        weight_decay: Number = 0.1,
        momentum: Number = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = NS_COEFFICIENTS,
        eps: float = NS_EPS,
        ns_steps: int = NS_STEPS,
        adjust_lr_fn: str | None = None,
        *,
        ns_dtype: torch.dtype | None = None,
        **extras: Unpack[Extras],
    ) -> None:
        defaults: dict[str, Any] = dict(
            lr=lr,
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            ns_coefficients=ns_coefficients,
            eps=eps,
            ns_steps=ns_steps,
            adjust_lr_fn=adjust_lr_fn,
        )
        if ns_dtype is not None:
            defaults["ns_dtype"] = ns_dtype
        super().__init__(params, muon, defaults, **extras)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict) and not param_group.get("use_muon", True):
            param_group.update(_ADAMW | param_group)
        super().add_param_group(param_group)

    @classmethod
    def _check_group(cls, group: Group, defaults: Mapping[str, Any], read: bool = False) -> None:
        super()._check_group(group, defaults, read)
        if not group.get("use_muon", True):
            check_options(group, _ADAMW, read)
        elif any(isinstance(n, Tensor) for n in (group["eps"], *group["ns_coefficients"])):
            raise TypeError("eps and ns_coefficients must be floats in a Muon group, not tensors")
        scalings = (None, "original", "match_rms_adamw", "spectral_unclamped")
        check_choice("adjust_lr_fn", group["adjust_lr_fn"], scalings)
        dtypes = (None, torch.bfloat16, torch.float16, torch.float32, torch.float64)
        check_choice("ns_dtype", group.get("ns_dtype"), dtypes)
        if not isinstance(steps := plain(group["ns_steps"]), Integral) or not 0 <= int(steps) < 100:
            raise ValueError(f"ns_steps must be an integer from 0 to 99, not {steps!r}")

    def _check_contents(self, index: int, group: Group) -> None:
        super()._check_contents(index, group)
        for place, param in enumerate(group["params"] if group.get("use_muon", True) else ()):
            if param.ndim < 2:
                raise ValueError(
                    f"Muon needs matrices, but {parameter_name(group, index, place)} has shape "
                    f"{tuple(param.shape)}: move it to a group with use_muon=False, or let "
                    'compiled_optim.create("muon", model) make the groups'
                )
