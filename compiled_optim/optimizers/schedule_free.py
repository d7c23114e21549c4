from typing import Any, ClassVar, Unpack

import torch
from torch.optim.optimizer import ParamsT

from compiled_optim._torch import private
from compiled_optim.core.averages import drop_copies
from compiled_optim.core.built_in import BuiltIn
from compiled_optim.core.exact_weights import read_exact, write_exact
from compiled_optim.core.keywords import Extras, Number
from compiled_optim.core.validation import ANY, FRACTION, ZERO_TO_ONE, Range, Ranges, check_pair
from compiled_optim.rules.schedule_free import adamw_schedule_free


class AdamWScheduleFree(BuiltIn):
    """Schedule-free AdamW (Defazio et al., arXiv:2405.15682), as in the schedulefree package.

        γ = lr·min(1, t/warmup_steps)        v ← β₂·v + (1−β₂)·g²
        z ← z − γ·(g / (√(v/(1−β₂ᵗ)) + eps) + weight_decay·y)
        x ← the average of every z, weighted by tʳ·(the largest γ so far)^weight_lr_power
        y = β₁·x + (1−β₁)·z

    Call `train()` before stepping, which makes the weights y, and `eval()` before evaluating or
    saving them, which makes them x.

    z starts at the weights, and t counts the group's steps. Groups hold `k` (t), `weight_sum`,
    `lr_max` and `scheduled_lr` (γ). Checkpoints cross both ways with schedulefree. With
    `precision="master"` the two modes move the float32 weights, so evaluating loses nothing to
    rounding.

    Quirk: `eval()` leaves BatchNorm's statistics, so run some training batches forward after it.
    Departures: `p.grad` is not overwritten; `eval()` at β₁ = 0 is refused before any weight moves.

    Args:
        params: Parameters, named parameters or groups, as for torch.optim.
        lr: The rate of z, which needs no schedule.
        betas: Where y lies between z and x, and the decay of the average of g².
        eps: Added to the root of the second moment.
        weight_decay: The rate at which z follows −y.
        warmup_steps: The steps over which lr rises from 0.
        r: Step t weighs tʳ in the average.
        weight_lr_power: It also weighs the largest lr so far, to this power.
        foreach: Changes nothing.
    """

    _optional_keys = ("scheduled_lr",)
    _ranges: ClassVar[Ranges] = {
        "betas": [ZERO_TO_ONE, FRACTION],
        **dict.fromkeys(("weight_decay", "warmup_steps", "r", "weight_lr_power"), ANY),
    }

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 0.0025,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: Number = 1e-8,
        weight_decay: Number = 0,
        warmup_steps: int = 0,
        r: Number = 0.0,
        weight_lr_power: Number = 2.0,
        foreach: bool | None = True,
        **extras: Unpack[Extras],
    ) -> None:
        defaults = dict(
            lr=lr,
            betas=check_pair(betas),
            eps=eps,
            weight_decay=weight_decay,
            warmup_steps=warmup_steps,
            r=r,
            weight_lr_power=weight_lr_power,
            foreach=foreach,
        )
        progress = dict(train_mode=False, k=0, weight_sum=0.0, lr_max=-1.0, scheduled_lr=0.0)
        super().__init__(params, adamw_schedule_free, defaults | progress, **extras)

    def train(self) -> None:
        """Put the weights at y, where gradients are taken."""
        for group in self.param_groups:
            if not group["train_mode"]:
                self._move_towards_z(group, 1 - group["betas"][0])
                group["train_mode"] = True

    def eval(self) -> None:
        """Put the weights at the average x, which is the model to evaluate and to save."""
        training = [group for group in self.param_groups if group["train_mode"]]
        for group in training:
            Range(above=0).check("for eval(), betas[0]", group["betas"][0], read=True)
        for group in training:
            self._move_towards_z(group, 1 - 1 / group["betas"][0])
            group["train_mode"] = False

    @torch.no_grad()
    def _move_towards_z(self, group: dict[str, Any], share: Number) -> None:
        self._averages.refuse_if_swapped_in("a change of mode")
        drop_copies(group["params"])
        for param in group["params"]:
            state = self.state.get(param, {})
            if state.get("z") is None:
                continue
            # While every step so far was skipped, z has yet to take the weight's value.
            z, has_z = private.local_shard(state["z"]).to(param.device), state.get("z_written")
            exact = read_exact(param, state, z.dtype)
            moved = exact.lerp(z.to(exact.dtype), float(share))
            write_exact(
                param, state, moved if has_z is None else torch.where(has_z != 0, moved, exact)
            )

    def _check_ready(self) -> None:
        super()._check_ready()
        if all(group["train_mode"] for group in self.param_groups):
            return
        # torch.distributed.checkpoint gets the first state by a step at lr 0, where x = y = z.
        if any(self.state.values()) or any(group["lr"] != 0 for group in self.param_groups):
            raise RuntimeError("the weights are in eval mode: call optimizer.train() before step()")

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """The group joins in the mode that the others are in."""
        if self.param_groups and isinstance(param_group, dict):
            param_group.setdefault("train_mode", self.param_groups[0]["train_mode"])
        super().add_param_group(param_group)
