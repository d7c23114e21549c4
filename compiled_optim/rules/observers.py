"""What any rule can keep on the side: an average of the weights, and norms for a log."""

import torch
from torch import Tensor

from .step import FullStep

NORM_KEYS = {name: f"tracked_{name}_norm" for name in ("grad", "update", "weight")}


def observe(x: FullStep, new: Tensor) -> None:
    if x.has("ema_decay"):
        _average(x, new)
    if x.option("track_norms"):
        values = (x.unclipped, x.stored_after - x.stored_before, x.stored_after)
        for key, value in zip(NORM_KEYS.values(), values, strict=True):
            x.state(key, per="tensor")
            x.store(**{key: x.norm(value)})


def caught_up(average: Tensor, weight: Tensor, decay: Tensor, last: Tensor, now: Tensor) -> Tensor:
    """The average after the steps from `last` to `now`, in which the weight has stood still."""
    kept = torch.where(last == 0, 0.0, decay ** (now - last))
    return kept * average + (1 - kept) * weight


def _average(x: FullStep, new: Tensor) -> None:
    """As torch's `AveragedModel`, whose first update is a copy."""
    decay, t = x.hyper("ema_decay"), x.count("ema_updates", per="optimizer")
    old = x.state("weight_ema", dtype=torch.promote_types(x.dtype, torch.float32))
    old = caught_up(old, x.weight, decay, x.state("weight_ema_step", per="tensor"), t - 1)
    # Step 0 says that the average is the weight, whatever that then is. It stays so after a first
    # step at lr 0, which torch.distributed.checkpoint takes before it has loaded the weights.
    step = torch.where((t == 1) & (x.hyper("lr") == 0), 0.0, t) if x.has("lr") else t
    share = torch.where(t == 1, 1.0, 1 - decay)
    x.store(weight_ema=old + share * (new - old), weight_ema_step=step)
