"""What a profile found, as plain data."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from compiled_optim.tool.bench.memory import format_bytes


@dataclass
class OptimizerReport:
    """One row of the report: all optimizers with the same class, shapes and flags.

    Sizes are those of one optimizer, and steps and shares those of all together. Times are means
    without the switch. They leave out the first step, closures and wrapped optimizers.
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
    # The time of all steps, switched or not, including the first.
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
class Findings:
    """The figures and the verdict. They are filled in when the profiled block ends."""

    # None if nothing was compared.
    verdict: Literal["switch", "keep"] | None = None
    # The speed-up of a whole iteration, and its 95% interval. None if the run was too short.
    speed_up: float | None = None
    speed_up_range: list[float] | None = None
    same_step: bool | None = None
    # What the switch took to start, which the speed-up leaves out.
    startup_seconds: float | None = None
    # The speed-up from `fused=True`, if the script could add that.
    fused_speed_up: float | None = None
    fused_does_as_well: bool = False
    mostly_small_operations: bool = False
    # The number of iterations after the first step, and their mean time without the switch.
    iterations: int = 0
    iteration_seconds: float | None = None
    # The shares of that time that go to "step", "clipping", "unscaling" and "zero_grad".
    shares: dict[str, float] = field(default_factory=dict)
    # In the order of their first steps.
    optimizers: list[OptimizerReport] = field(default_factory=list)
    stopped_early: bool = False
    # The time of the whole block or script, with its imports and set-up.
    seconds: float = 0.0
    # The command that runs the script switched, if the script was run by a command.
    replacement: str | None = None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)
