"""Reads what `rules/observers.py` keeps in an optimizer's state."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._torch import private
from ..rules.observers import NORM_KEYS, caught_up


def norms_of(optimizer: Optimizer) -> dict[str | int, dict[str, Tensor]]:
    if not any(group.get("track_norms") for group in optimizer.param_groups):
        raise RuntimeError("norms are kept only with track_norms=True")
    norms, first = {}, 0
    for group in optimizer.param_groups:
        params = group["params"]
        names = group.get("param_names", range(first, first + len(params)))
        first += len(params)
        for name, param in zip(names, params, strict=True) if group.get("track_norms") else ():
            if NORM_KEYS["grad"] in (entry := optimizer.state.get(param, {})):
                norms[name] = {kind: entry[key] for kind, key in NORM_KEYS.items()}
    return norms


@contextmanager
def averaged(optimizer: Optimizer) -> Iterator[None]:
    groups = [group for group in optimizer.param_groups if group.get("ema_decay") is not None]
    if not groups:
        raise RuntimeError("an average of the weights is kept only with ema_decay")
    now, originals = optimizer.param_groups[0].get("ema_updates", 0), []
    try:
        for group in groups:
            for param in group["params"]:
                if "weight_ema" in (entry := optimizer.state.get(param, {})):
                    weight = private.local_shard(param).detach()
                    numbers = (group["ema_decay"], entry["weight_ema_step"], now)
                    average = private.local_shard(entry["weight_ema"]).to(weight.device)
                    originals.append((param, weight.clone()))
                    _put(
                        param,
                        caught_up(
                            average, weight.to(average.dtype), *(_on(weight, n) for n in numbers)
                        ),
                    )
        yield
    finally:
        for param, original in originals:
            _put(param, original)


def _on(weight: Tensor, number: float | Tensor) -> Tensor:
    return torch.as_tensor(number, dtype=torch.float64, device=weight.device).reshape(())


def _put(param: Tensor, values: Tensor) -> None:
    private.local_shard(param).detach().copy_(values)
