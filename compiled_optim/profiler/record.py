"""The steps of one optimizer."""

import statistics
from dataclasses import dataclass, field
from typing import NamedTuple

from torch.optim import Optimizer

from compiled_optim.profiler.report import OptimizerReport
from compiled_optim.profiler.sites import Site
from compiled_optim.profiler.snapshot import Snapshot


class Sample(NamedTuple):
    seconds: float
    since_last_step: float
    compilations: int
    traced: bool


def public_name(cls: type) -> str:
    if cls.__module__.startswith("torch.optim."):
        return f"torch.optim.{cls.__name__}"
    package = cls.__module__.partition(".")[0]
    return cls.__name__ if package == "__main__" else f"{package}.{cls.__name__}"


@dataclass
class Record:
    cls: type[Optimizer]
    site: Site | None
    snapshot: Snapshot
    samples: list[Sample] = field(default_factory=list)
    wraps: set[str] = field(default_factory=set)
    last_step_ended: float = 0.0

    def summarize(self) -> OptimizerReport:
        first, *later = self.samples
        # The first step allocates and compiles, and tracing slows every operation.
        steady = [sample for sample in later if not sample.traced] or later
        step = statistics.median(sample.seconds for sample in steady or [first])
        iteration = statistics.median(s.since_last_step for s in steady) if steady else None
        return OptimizerReport(
            name=public_name(self.cls),
            tensors=self.snapshot.tensors,
            parameter_bytes=self.snapshot.parameter_bytes,
            state_bytes=self.snapshot.state_bytes,
            steps=len(self.samples),
            first_step_seconds=first.seconds,
            step_seconds=step,
            iteration_seconds=iteration,
            share=step / iteration if iteration else None,
            recompiles=sum(sample.compilations for sample in later),
            wraps=sorted(self.wraps),
            location=self.site.location if self.site else None,
            line=self.site.line if self.site else None,
        )
