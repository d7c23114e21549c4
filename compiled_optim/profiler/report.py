"""What a profile found, as plain data and as sentences."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from compiled_optim.bench.memory import format_bytes

# Timing noise makes a smaller speed-up meaningless.
SMALLEST_SPEEDUP = 1.05


@dataclass(frozen=True)
class Comparison:
    """Our equivalent on the same shapes. Savings apply `speedup` to the step as it was profiled."""

    equivalent: str
    compiled: bool
    step_seconds: float
    first_step_seconds: float
    speedup: float
    saved_seconds: float
    replacement: str
    same_numbers: bool


@dataclass
class OptimizerReport:
    """Times are medians without the first step, and leave out closures and wrapped optimizers."""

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

    def advice(self) -> list[str]:
        ours = self.comparison
        if ours is None:
            return [self.no_comparison] if self.no_comparison else []
        mode = "compiled" if ours.compiled else "eager"
        measured = f"{ours.equivalent} ({mode}) runs at {ours.speedup:.2f}x its speed"
        if ours.speedup < SMALLEST_SPEEDUP:
            return [f"No gain: on the same shapes, {measured}. Keep it."]
        gain = f"{ours.saved_seconds * 1000:.3f} ms a step"
        if self.iteration_seconds:
            gain += f", {ours.saved_seconds / self.iteration_seconds:.1%} of the iteration"
        payback = math.ceil(ours.first_step_seconds / ours.saved_seconds)
        lines = [
            f"Expected gain: {gain}. On the same shapes, {measured}.",
            f"Our first step: {ours.first_step_seconds:.2f} s, earned back by step {payback:,}.",
            f"Import compiled_optim and change {self.location or 'the line that builds it'}:",
            *([f"  - {self.line}"] if self.line else []),
            f"  + {ours.replacement}",
        ]
        if not ours.same_numbers:
            lines.append("Implementations differ in defaults and details: compare the loss curves.")
        return lines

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

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        lines = []
        for entry in self.optimizers:
            figures = ", ".join(f"{name} {value}" for name, value in entry.figures().items())
            lines += [f"{entry.name}: {figures}", *(f"  {line}" for line in entry.advice())]
        return "\n".join(lines) or "No optimizer took a step."
