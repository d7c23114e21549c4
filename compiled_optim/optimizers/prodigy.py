import copy
from collections.abc import Mapping
from typing import Any, ClassVar, TypeGuard, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from compiled_optim._torch import fsdp, private
from compiled_optim.core.built_in import BuiltIn
from compiled_optim.core.keywords import Extras, Number
from compiled_optim.core.validation import ANY, POSITIVE, Ranges, check_pair, plain
from compiled_optim.engine.groups import Group
from compiled_optim.engine.storage.sharding import is_distributed
from compiled_optim.rules.prodigy import prodigy

# There is one estimate of d, so these cannot differ between groups.
_SHARED = ("betas", "beta3", "d0", "d_coef", "growth_rate", "decouple", "use_bias_correction")
# The state that prodigyopt keeps as vectors.
_FLAT = ("s", "p0")


class Prodigy(BuiltIn):
    """Prodigy (Mishchenko and Defazio, arXiv:2306.06101), as in prodigyopt.

    It is Adam at the rate d·lr, where d estimates the distance from the first weights to the
    solution. Leave lr at 1. Here p₀ is the first weight, and the sums span all tensors.

        γ = d·lr,  times √(1−β₂ᵗ)/(1−β₁ᵗ) if use_bias_correction
        m ← β₁·m + (1−β₁)·d·g        v ← β₂·v + (1−β₂)·d²·g²
        s ← β₃·s + d/d0·γ·g          (d in place of γ if safeguard_warmup)
        n ← β₃·n + d/d0·γ·Σ⟨g, p₀ − p⟩
        d ← the largest d_coef·n/Σ|s| so far, but at most d·growth_rate once it has left d0
        p ← p·(1 − γ·weight_decay) − γ·m/(√v + d·eps)

    There is one estimate, so all groups must have the same lr or 0, and the same `betas`, `beta3`,
    `d0`, `d_coef`, `growth_rate`, `decouple` and `use_bias_correction`. Tensors are not compared.
    Groups hold `d`, `d_max`, `d_hat`, `d_numerator`, `d_denom` and `k`.

    Checkpoints cross both ways with prodigyopt. They hold s and p₀ as vectors unless those are
    sharded, so torch.distributed.checkpoint needs `LoadPlanner` between FSDP2 and whole weights.

    Quirk: a group at lr 0 still gets decoupled decay, and moves by any m that it has. Departures:
    `p.grad` is not overwritten; at β₁ = 0, a group at lr 0 does not follow its gradient.

    Args:
        params: Parameters, named parameters or groups, as for torch.optim.
        lr: Multiplies d; a scheduler works on this.
        betas: The decays of the averages of the gradient and of its square.
        beta3: The decay of the sums that estimate d. None means √β₂.
        eps: Times d, it is added to the root of the second moment.
        weight_decay: The rate at which weights shrink.
        decouple: Shrink the weights as AdamW does, and not through the gradient.
        use_bias_correction: Apply Adam's bias correction.
        safeguard_warmup: Leave lr out of the estimate's denominator, so warm-up cannot inflate d.
        d0: The first estimate.
        d_coef: Multiplies the estimate; tune this in place of lr.
        growth_rate: The largest factor by which d grows in a step.
        fsdp_in_use: Only False: `fully_shard` needs no flag.
        slice_p: Only 1: the estimate uses every element.
    """

    _optional_keys = ("d_denom", "d_hat")
    _ranges: ClassVar[Ranges] = {
        **dict.fromkeys(("d0", "eps"), POSITIVE),
        **dict.fromkeys(("weight_decay", "beta3", "d_coef", "growth_rate"), ANY),
    }

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1.0,
        betas: tuple[Number, Number] = (0.9, 0.999),
        beta3: float | None = None,
        eps: Number = 1e-8,
        weight_decay: Number = 0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: Number = 1.0,
        growth_rate: Number = float("inf"),
        fsdp_in_use: bool = False,
        slice_p: int = 1,
        **extras: Unpack[Extras],
    ) -> None:
        if fsdp.is_building_for_zero():
            raise ValueError(
                "Prodigy estimates d from all tensors, but ZeroRedundancyOptimizer gives each rank "
                "only some, and saves one rank's d: shard with fully_shard (FSDP2)"
            )
        defaults = dict(
            lr=lr,
            betas=check_pair(betas),
            beta3=beta3,
            eps=eps,
            weight_decay=weight_decay,
            decouple=decouple,
            use_bias_correction=use_bias_correction,
            safeguard_warmup=safeguard_warmup,
            d0=d0,
            d_coef=d_coef,
            growth_rate=growth_rate,
            fsdp_in_use=fsdp_in_use,
            slice_p=slice_p,
        )
        estimates = dict(d=d0, d_max=d0, d_hat=d0, d_numerator=0.0, d_denom=0.0, k=0)
        super().__init__(params, prodigy, defaults | estimates, **extras)

    @classmethod
    def _check_group(cls, group: Group, defaults: Mapping[str, Any], read: bool = False) -> None:
        super()._check_group(group, defaults, read)
        if group.get("slice_p", 1) != 1:
            raise ValueError(f"slice_p={group['slice_p']} is not supported: d uses every element")
        if group.get("fsdp_in_use"):
            raise ValueError(
                "fsdp_in_use=True is not supported: shard with fully_shard, which needs no flag"
            )

    def _check_ready(self) -> None:
        super()._check_ready()
        for index, group in enumerate(self.param_groups[1:], 1):
            first = self.param_groups[0]
            for name in _SHARED:
                if group[name] is not first[name] and _differ(
                    plain(group[name]), plain(first[name])
                ):
                    raise ValueError(
                        f"Prodigy takes one {name} for all groups, but group 0 has {first[name]} "
                        f"and group {index} has {group[name]}"
                    )
        rates = {plain(g["lr"]) for g in self.param_groups if not isinstance(g["lr"], Tensor)} - {0}
        if len(rates) > 1:
            raise ValueError(f"Prodigy's groups must share one lr or have 0, not {sorted(rates)}")

    def sync_hyperparameters(self) -> None:
        """Send changed floats to the device without waiting, for a CUDA graph's next replay."""
        self._check_ready()
        super().sync_hyperparameters()

    @private.untraced
    def state_dict(self) -> dict[str, Any]:
        """The state in prodigyopt's form, where `s` and `p0` are vectors unless sharded."""
        # As the first hook, since the user's may return any form.
        with self.register_state_dict_post_hook(_flattened, prepend=True):
            return super().state_dict()

    def _translated(self, state_dict: Mapping[str, Any]) -> Mapping[str, Any]:
        state = copy.copy(state_dict["state"])
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for param, number in zip(group["params"], saved["params"], strict=True):
                if state.get(number):
                    state[number] = _shaped_like(param, state[number], saved)
        return {**state_dict, "state": state}


def _differ(one: Any, other: Any) -> bool:
    """Tensors are taken on trust, as a step never reads one."""
    one, other = plain(one), plain(other)
    if isinstance(one, tuple | list) and isinstance(other, tuple | list):
        return any(map(_differ, one, other))
    return not (isinstance(one, Tensor) or isinstance(other, Tensor) or one == other)


def _is_local(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and not is_distributed(value)


def _flattened(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    state = copy.copy(saved["state"])
    for number in (number for group in saved["param_groups"] for number in group["params"]):
        if entry := state.get(number):
            state[number] = entry | {
                k: entry[k].flatten() for k in _FLAT if _is_local(entry.get(k))
            }
    return saved | {"state": state}


def _shaped_like(param: Tensor, saved: dict[str, Any], group: Group) -> dict[str, Any]:
    entry = dict(saved)
    for key in _FLAT:
        if _is_local(value := entry.get(key)) and value.shape == (param.numel(),):
            entry[key] = value.reshape(param.shape)
    # prodigyopt keeps a single 0 for weights that began all zero, and no average at β₁ = 0.
    if _is_local(start := entry.get("p0")) and start.dim() == 0:
        entry["p0"] = start.expand(param.shape)
    if "exp_avg" not in entry and tuple(group.get("betas", ()))[:1] == (0,):
        entry["exp_avg"] = torch.zeros_like(param)
    return entry
