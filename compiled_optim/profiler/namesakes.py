"""Finds out whether another package's optimizer takes the same steps as ours of its name."""

import copy
import inspect
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from compiled_optim.profiler.equivalents import Equivalent
from compiled_optim.profiler.scratch import Blueprint
from compiled_optim.profiler.snapshot import Group, Snapshot, take_snapshot

STEPS = 12
TOLERANCE = 1e-3
# The sizes of a weight's and of its gradient's elements. The first pair shows an epsilon, and the
# second a clamp or the kind of decay.
SCALES = ((0.02, 1e-4), (1.0, 1.0))
# Past the length from which some rules treat a matrix differently.
LONGEST = 160


@dataclass(frozen=True)
class Origin:
    """An optimizer before its first step, when its counters are still at their start."""

    cls: type[Optimizer]
    snapshot: Snapshot
    # Some keep their options outside the groups.
    attributes: dict[str, Any]

    @classmethod
    def of(cls, optimizer: Optimizer) -> "Origin":
        plain = bool | int | float | str | tuple | None
        attributes = {k: v for k, v in vars(optimizer).items() if isinstance(v, plain)}
        return cls(type(optimizer), take_snapshot(optimizer), attributes)


def difference(origin: Origin, equivalent: Equivalent) -> str | None:
    """Why ours is no swap, from a few steps of both on small tensors. None if it is one."""
    (device,), groups = origin.snapshot.devices, [_small(g) for g in origin.snapshot.groups]
    snapshot = replace(origin.snapshot, groups=groups)
    start = _noise(snapshot, device, seed=0, of_weights=True)
    params = [nn.Parameter(weight.clone()) for weight in start]
    ours = _movement(Blueprint(snapshot, equivalent).ours(params, compile=False), snapshot, start)
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            theirs = _movement(_rebuild(origin, snapshot, start), snapshot, start)
    except Exception as error:  # another package's code may raise anything
        return f"No swap is advised: its steps could not be compared with ours ({error!r})."
    if not any(moved.any() for moved in theirs):
        return "No swap is advised: it did not move the weights on which it was compared with ours."
    for own, other, weight in zip(ours, theirs, start, strict=True):
        rounding = STEPS**0.5 * torch.finfo(weight.dtype).eps * weight.abs().mean()
        if not (own - other).abs().mean() <= TOLERANCE * other.abs().mean() + rounding:
            ratio = (other.norm() / own.norm()).item()
            size = "" if 0.9 < ratio < 1.1 else f", and these are {ratio:.3g} times as large"
            return f"No swap is advised: {equivalent.name} takes other steps{size}."
    return None


def _small(group: Group) -> Group:
    """With one float32 tensor for each scale and number of dimensions."""
    shapes = {spec.ndim: spec.shape for spec in sorted(group.specs, key=Tensor.numel)}
    small = [[min(n, LONGEST if i < 2 else 3) for i, n in enumerate(s)] for s in shapes.values()]
    specs = [torch.empty(s, dtype=torch.float32, device="meta") for s in small for _ in SCALES]
    # A warm-up starts at a rate of 0, where all rules agree.
    peak = {"lr": group.options["initial_lr"]} if "initial_lr" in group.options else {}
    return Group(specs, group.options | peak)


def _noise(snapshot: Snapshot, device: torch.device, seed: int, of_weights: bool) -> list[Tensor]:
    generator, tensors = torch.Generator(device).manual_seed(seed), []
    for place, spec in enumerate(snapshot.specs):
        weight, gradient = SCALES[place % len(SCALES)]
        noise = torch.empty_like(spec, device=device).normal_(generator=generator)
        tensors.append(noise * (weight if of_weights else gradient))
    return tensors


def _rebuild(origin: Origin, snapshot: Snapshot, start: list[Tensor]) -> Optimizer:
    params = (nn.Parameter(weight.clone()) for weight in start)
    groups = [
        {**copy.deepcopy(group.options), "params": list(islice(params, len(group.specs)))}
        for group in snapshot.groups
        if group.specs
    ]
    accepted, known = (
        inspect.signature(origin.cls).parameters,
        origin.attributes | snapshot.defaults,
    )
    optimizer = origin.cls(groups, **{name: known[name] for name in accepted if name in known})
    vars(optimizer).update(origin.attributes)
    return optimizer


def _movement(optimizer: Any, snapshot: Snapshot, start: list[Tensor]) -> list[Tensor]:
    params = [p for group in optimizer.param_groups for p in group["params"]]
    if train := getattr(optimizer, "train", None):  # a schedule-free one steps only after this
        train()
    steady = _noise(snapshot, start[0].device, seed=1, of_weights=False)
    for step in range(STEPS):
        noise = _noise(snapshot, start[0].device, seed=2 + step, of_weights=False)
        for param, mean, own in zip(params, steady, noise, strict=True):
            param.grad = (mean + own).to_sparse() if snapshot.sparse_gradients else mean + own
        optimizer.step()
    return [param.detach() - weight for param, weight in zip(params, start, strict=True)]
