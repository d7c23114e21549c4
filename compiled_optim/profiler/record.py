"""The steps of one optimizer."""

from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from torch.optim import Optimizer

from compiled_optim.profiler.equivalents import Equivalent
from compiled_optim.profiler.namesakes import Origin
from compiled_optim.profiler.places import Place
from compiled_optim.profiler.report import OptimizerReport
from compiled_optim.profiler.snapshot import Snapshot
from compiled_optim.switch.notices import public_name


class Sample(NamedTuple):
    seconds: float
    since_last_step: float
    compilations: int
    traced: bool


@dataclass
class Record:
    cls: type[Optimizer]
    place: Place | None
    snapshot: Snapshot
    equivalent: Equivalent | str
    # Of another package's optimizer that has the name of one of ours.
    origin: Origin | None
    samples: list[Sample] = field(default_factory=list)
    wraps: set[str] = field(default_factory=set)
    last_step_ended: float = 0.0

    @property
    def is_compiled(self) -> bool:
        return any(sample.compilations for sample in self.samples)

    def steady(self) -> list[Sample]:
        """The first step allocates and compiles, and tracing slows every operation."""
        later = self.samples[1:]
        return [sample for sample in later if not sample.traced] or later or self.samples

    def summarize(self) -> OptimizerReport:
        first, *later = self.samples
        steady = self.steady()
        # Totals, since a median would drop what comes only now and then, such as rollouts.
        elapsed = sum(sample.since_last_step for sample in steady) if later else 0.0
        # Steps that overlap in several threads take their time only once.
        stepping = sum(min(sample.seconds, sample.since_last_step) for sample in steady)
        return OptimizerReport(
            name=public_name(self.cls),
            tensors=self.snapshot.tensors,
            parameter_bytes=self.snapshot.parameter_bytes,
            state_bytes=self.snapshot.state_bytes,
            steps=len(self.samples),
            first_step_seconds=first.seconds,
            step_seconds=fmean(sample.seconds for sample in steady),
            iteration_seconds=elapsed / len(steady) if later else None,
            share=stepping / elapsed if elapsed else None,
            recompiles=sum(sample.compilations for sample in later),
            total_seconds=sum(sample.seconds for sample in self.samples),
            wraps=sorted(self.wraps),
            location=self.place.location if self.place else None,
            line=self.place.line if self.place else None,
        )
