"""What a profile found, as plain data and as sentences."""

from dataclasses import asdict, dataclass, field
from typing import Any

from compiled_optim.bench.memory import format_bytes
from compiled_optim.profiler.advice import Recommendation, advise, recommend


@dataclass(frozen=True)
class Change:
    """How to switch."""

    instruction: str


@dataclass(frozen=True)
class TorchForm:
    """The same class of torch's with other keywords, such as `fused=True`."""

    keywords: str
    speedup: float
    saved_seconds: float
    change: Change


@dataclass(frozen=True)
class Comparison:
    """Our equivalent on the same shapes. Savings apply `speedup` to the step as it was profiled."""

    equivalent: str
    compiled: bool
    step_seconds: float
    # From the constructor to the end of the first step, in the profiler's process.
    first_step_seconds: float
    speedup: float
    saved_seconds: float
    # The command or the line of code that `change` asks for.
    replacement: str
    # False for 16-bit weights, which ours rounds at random.
    same_numbers: bool
    change: Change
    missing_options: list[str] = field(default_factory=list)
    # The fastest of torch's forms other than the profiled one.
    fastest_torch: TorchForm | None = None
    # Whether `first_step_seconds` includes a build.
    built_kernels: bool = False
    # The same, with the import, alone in a new process. Only timed where ours is recommended.
    startup_seconds: float | None = None
    # `first_step_seconds` where an equal optimizer has come before. Timed as rarely.
    next_start_seconds: float | None = None


@dataclass
class OptimizerReport:
    """Times are means without the first step, and leave out closures and wrapped optimizers."""

    name: str
    tensors: int
    parameter_bytes: int
    state_bytes: int
    steps: int
    first_step_seconds: float
    step_seconds: float
    iteration_seconds: float | None
    share: float | None
    recompiles: int
    wraps: list[str]
    location: str | None
    line: str | None
    comparison: Comparison | None = None
    no_comparison: str | None = None
    # What our state would take, by `state_bits`, where that is less than now.
    narrower_state_bytes: dict[int, int] = field(default_factory=dict)
    # All steps together, the first too.
    total_seconds: float = 0.0
    # The place in the report of an earlier, equal optimizer, whose measurement this one shares.
    same_as: int | None = None

    @property
    def recommendation(self) -> Recommendation | None:
        return recommend(self)

    def advice(self) -> list[str]:
        return advise(self)

    def figures(self) -> dict[str, str]:
        iteration = self.iteration_seconds
        return {
            "tensors": f"{self.tensors:,}",
            "weights": format_bytes(self.parameter_bytes),
            "state": format_bytes(self.state_bytes),
            "steps": f"{self.steps:,}",
            "step": f"{self.step_seconds * 1000:.3f} ms",
            "iteration": "-" if iteration is None else f"{iteration * 1000:.3f} ms",
            "share": "-" if self.share is None else f"{self.share:.1%}",
            "recompiles": str(self.recompiles),
        }


@dataclass
class Report:
    """Filled in when the profiled block ends, in the order of the optimizers' first steps."""

    optimizers: list[OptimizerReport] = field(default_factory=list)
    stopped_early: bool = False
    # The whole block or script, with its imports and set-up.
    seconds: float = 0.0

    def to_dict(self) -> dict[str, Any]:
        entries = [asdict(e) | {"recommendation": e.recommendation} for e in self.optimizers]
        return asdict(self) | {"optimizers": entries}

    def advice(self) -> list[tuple[str, list[str]]]:
        """A heading and lines for each optimizer, but once for equal ones that get the same."""
        alike: dict[tuple[int, Recommendation | None], list[OptimizerReport]] = {}
        for index, entry in enumerate(self.optimizers):
            first = index if entry.same_as is None else entry.same_as
            alike.setdefault((first, entry.recommendation), []).append(entry)
        return [
            (entry.name + (f", and {len(others):,} like it" if others else ""), lines)
            for entry, *others in alike.values()
            if (lines := advise(entry, others))
        ]

    def notes(self) -> list[str]:
        """What holds for the run as a whole."""
        if not self.optimizers:
            return []
        stepping = sum(entry.total_seconds for entry in self.optimizers)
        notes = [
            f"The run took {self.seconds:.2f} s with its set-up, and all steps {stepping:.2f} s."
        ]
        if self.stopped_early:
            notes.append(
                "It was cut short. Work that comes only now and then, such as evaluation or "
                "rollouts, may be missing, and then shares and gains are too high."
            )
        return notes

    def __str__(self) -> str:
        lines = []
        for entry in self.optimizers:
            figures = ", ".join(f"{name} {value}" for name, value in entry.figures().items())
            lines.append(f"{entry.name}: {figures}")
        for heading, advice in self.advice():
            lines += [heading, *(f"  {line}" for line in advice)]
        return "\n".join(lines + self.notes()) or "No optimizer took a step."
