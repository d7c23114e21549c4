"""Optimizers like a profiled one, on scratch tensors of the same shapes."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from compiled_optim.bench.memory import require_memory
from compiled_optim.bench.shapes import Workload, byte_count
from compiled_optim.bench.timing import Contender, stepping
from compiled_optim.optimizers import RuleOptimizer, convert
from compiled_optim.profiler.equivalents import Equivalent
from compiled_optim.profiler.snapshot import Snapshot

# Templates and gradients, then weights and up to four of state for each of two optimizers.
COPIES_OF_THE_WEIGHTS = 13


@dataclass(frozen=True)
class Blueprint:
    """Builds torch's optimizer or ours with the profiled one's groups, on any parameters."""

    snapshot: Snapshot
    equivalent: Equivalent

    def torchs(self, params: list[Any], **form: Any) -> Optimizer:
        cls = self.equivalent.torch_class
        assert cls is not None
        accepted = inspect.signature(cls).parameters
        defaults = {k: v for k, v in self.snapshot.defaults.items() if k in accepted}
        return cls(self._grouped(params, lambda options: {**options, **form}), **defaults | form)

    def ours(self, params: list[Any], **extras: Any) -> RuleOptimizer:
        """Built in the way that the advice says, so that whatever would be refused is refused."""
        if self.equivalent.torch_class:
            return convert(self.torchs(params), **extras)
        options = self.equivalent.options
        kept: Callable[..., dict[str, Any]] = dict if self.equivalent.is_same else options
        groups = self._grouped(
            params, lambda given: {k: v for k, v in kept(given).items() if k not in extras}
        )
        build: Callable[..., RuleOptimizer] = self.equivalent.ours
        optimizer = build(groups, **options(self.snapshot.defaults) | extras)
        if train := getattr(optimizer, "train", None):  # a schedule-free one steps only after this
            train()
        return optimizer

    def with_known_options(self) -> "Blueprint":
        """Without the script's own entries in the groups, which another process may not load."""
        known = self.equivalent.options
        groups = [replace(group, options=known(group.options)) for group in self.snapshot.groups]
        snapshot = replace(self.snapshot, groups=groups, defaults=known(self.snapshot.defaults))
        return replace(self, snapshot=snapshot)

    def _grouped(
        self, params: list[Any], options: Callable[[Mapping[str, Any]], dict[str, Any]]
    ) -> list[dict[str, Any]]:
        rest = iter(params)
        return [
            {"params": list(islice(rest, len(group.specs))), **options(group.options)}
            for group in self.snapshot.groups
            if group.specs
        ]


class Scratch:
    """Weights and gradients for a blueprint."""

    def __init__(self, blueprint: Blueprint) -> None:
        self.blueprint, specs = blueprint, blueprint.snapshot.specs
        (self.device,) = blueprint.snapshot.devices
        require_memory(COPIES_OF_THE_WEIGHTS * byte_count(specs), self.device, "the comparison")
        self.workload = Workload(specs, self.device)

    def contender(self, optimizer: Optimizer) -> Contender:
        params: list[Tensor] = [p for group in optimizer.param_groups for p in group["params"]]
        loss: Any = torch.ones((), device=self.device)
        dense = stepping(lambda: optimizer.step(lambda: loss), params, self.workload)

        def give_gradients() -> None:
            dense.before()
            for place, gradient in self.blueprint.snapshot.sparse_gradients.items():
                params[place].grad = gradient.clone()

        return replace(dense, before=give_gradients)
