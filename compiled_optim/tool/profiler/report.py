"""What a profile found, as plain data and as sentences."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from compiled_optim.tool.bench.memory import format_bytes

from .advice import conclusion, remarks


@dataclass
class OptimizerReport:
    """Equal optimizers. Sizes are those of one, and steps and shares those of all together.

    Times are means without the switch and the first step. They leave out closures and wrapped
    optimizers.
    """

    name: str
    count: int
    tensors: int
    parameter_bytes: int
    state_bytes: int
    steps: int
    first_step_seconds: float
    step_seconds: float
    iteration_seconds: float | None
    share: float | None
    recompiles: int
    # All steps as they were taken, the first too.
    total_seconds: float
    wraps: list[str]
    location: str | None
    line: str | None
    # Why the switch leaves its step alone.
    not_switched: str | None
    # Whether our step was torch's on the script's gradients. None if that was not checked.
    same_step: bool | None
    rounds_at_random: bool
    # What the state would take, by `state_bits`, where that is less than now.
    narrower_state_bytes: dict[int, int]

    @property
    def title(self) -> str:
        return self.name if self.count == 1 else f"{self.count:,} × {self.name}"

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
    """Filled in when the profiled block ends."""

    # None without a comparison.
    verdict: Literal["switch", "keep"] | None = None
    # Of a whole iteration, and its 95% interval. None where the run was too short to tell.
    speed_up: float | None = None
    speed_up_range: list[float] | None = None
    same_step: bool | None = None
    # What the switch took to start, which the speed-up leaves out.
    startup_seconds: float | None = None
    # The same for `fused=True`, where the script could add that.
    fused_speed_up: float | None = None
    fused_does_as_well: bool = False
    mostly_small_operations: bool = False
    # Those after the first step, and their mean time without the switch.
    iterations: int = 0
    iteration_seconds: float | None = None
    # Of that time: "step", "clipping", "unscaling" and "zero_grad".
    shares: dict[str, float] = field(default_factory=dict)
    # In the order of their first steps.
    optimizers: list[OptimizerReport] = field(default_factory=list)
    stopped_early: bool = False
    # The whole block or script, with its imports and set-up.
    seconds: float = 0.0
    # The command that runs the script switched, if the script was run by a command.
    replacement: str | None = None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        if not self.optimizers:
            return "No optimizer took a step."
        lines = []
        for entry in self.optimizers:
            figures = ", ".join(f"{name} {value}" for name, value in entry.figures().items())
            lines.append(f"{entry.title}: {figures}")
        return "\n".join([*lines, *remarks(self), *conclusion(self)])
