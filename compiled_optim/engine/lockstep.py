"""Drives cohorts through a step together, adding up the terms that they share."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from torch import Tensor

from .batch import Grads
from .program import Program
from .sharding import Sharding


class Runner(Protocol):
    program: Program
    sharding: Sharding | None
    vectors: dict[Any, Tensor]

    def load(self, grads: Grads) -> None: ...
    def run(self) -> Iterator[list[Tensor]]: ...
    def finish(self) -> None: ...


def run_in_lockstep(runners: Sequence[Runner], grads: Grads) -> None:
    # Every gradient is taken before the first write, so a bad one leaves everything as it was.
    for runner in runners:
        runner.load(grads)
    runs = [runner.run() for runner in runners]
    while paused := [terms for run in runs if (terms := next(run, None))]:
        for first, *others in zip(*paused, strict=True):
            for other in others:
                first.add_(other.to(first.device))
            if runners[0].program.may_skip:
                # Replicas normally agree already; if one alone overflows, all must skip.
                for sharding in dict.fromkeys(r.sharding for r in runners if r.sharding):
                    sharding.agree_across_replicas(first)
            for other in others:
                other.copy_(first)
    for runner in runners:
        runner.finish()
