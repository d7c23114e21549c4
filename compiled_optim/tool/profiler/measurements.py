"""What has been measured of the script's optimizers and iterations."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from compiled_optim._torch.private import local_shard
from compiled_optim.integrations.parameters import params_of
from compiled_optim.tool.bench.shapes import byte_count

from .origins import Origin
from .turns import Mode, Turns


@dataclass
class Mean:
    count: int = 0
    total: float = 0.0

    def add(self, value: float) -> None:
        self.count += 1
        self.total += value

    @property
    def value(self) -> float | None:
        return self.total / self.count if self.count else None


@dataclass(eq=False)
class OptimizerStats:
    """All optimizers of one `kind_of`. The sizes are those of the first."""

    name: str
    origin: Origin | None
    optimizers: int = 0
    tensors: int = 0
    parameter_bytes: int = 0
    state_bytes: int = 0
    narrower_state_bytes: dict[int, int] = field(default_factory=dict)
    # The time of each step in any mode, and the time from each step to that optimizer's next.
    steps: Mean = field(default_factory=Mean)
    intervals: Mean = field(default_factory=Mean)
    first_step_seconds: float = 0.0
    recompiles: int = 0
    wraps: set[str] = field(default_factory=set)
    # Why the switch leaves its steps alone.
    not_switched: str | None = None
    # Whether our step gave torch's results on real gradients. None until that has been checked.
    same_step: bool | None = None
    can_be_fused: bool = False
    rounds_at_random: bool = False
    # Whether any of these optimizers has taken our step.
    has_started: bool = False

    def note_sizes(self, optimizer: Optimizer) -> None:
        params = params_of(optimizer)
        self.tensors = len(params)
        self.parameter_bytes = byte_count(_tensors_in(params))
        self.state_bytes = state_bytes(optimizer)


class IterationStats:
    """The script's time, from its first step on.

    Calls and costs are kept for each part of an iteration. A part is either an `OptimizerStats`,
    which stands for its optimizers' steps, or a name such as "clipping".
    """

    def __init__(self) -> None:
        self.seconds = 0.0
        # The first switched iterations build kernels, so their time is kept apart.
        self.warm_up_seconds = 0.0
        self.modes: Counter[Mode] = Counter()
        self.calls: Counter[Hashable] = Counter()
        # The calls of the iteration that is under way.
        self._open_calls: Counter[Hashable] = Counter()
        # What a call takes without the switch.
        self._plain_costs: dict[Hashable, Mean] = {}
        # For each iteration, its seconds for each operation that autograd has recorded.
        self.seconds_per_operation: list[float] = []

    def add_iteration(self, seconds: float, turns: Turns, operations: int) -> None:
        mode = turns.mode
        if turns.is_building:
            self.warm_up_seconds += seconds
            return
        self.seconds += seconds
        self.modes[mode] += 1
        self.calls += self._open_calls
        if operations and mode in (Mode.PLAIN, Mode.SYNCHRONIZED):
            self.seconds_per_operation.append(seconds / operations)

    def count_call(self, part: Hashable) -> None:
        self._open_calls[part] += 1

    def add_plain_cost(self, part: Hashable, seconds: float) -> None:
        self._plain_costs.setdefault(part, Mean()).add(seconds)

    def begin_iteration(self) -> None:
        self._open_calls.clear()

    def plain_cost(self, part: Hashable) -> float | None:
        return self._plain_costs[part].value if part in self._plain_costs else None


def kind_of(optimizer: Optimizer) -> object:
    """Equal for optimizers that do the same work, as the trials of a sweep over rates do."""
    groups = []
    for group in optimizer.param_groups:
        options = _form({key: group.get(key) for key in optimizer.defaults})
        params = tuple((_shape_of(param), param.dtype, param.device) for param in group["params"])
        groups.append((options, params))
    return type(optimizer), tuple(groups)


def state_bytes(optimizer: Optimizer) -> int:
    return byte_count(_tensors_in(optimizer.state))


def _shape_of(param: Tensor) -> object:
    return None if is_lazy(param) else param.shape


def _form(value: Any) -> object:
    """The part of an option that may change a step's work. For a float, whether it is 0."""
    if isinstance(value, dict):
        return tuple((key, _form(item)) for key, item in value.items())
    if isinstance(value, tuple | list):
        return tuple(map(_form, value))
    if isinstance(value, float):
        return float, value == 0
    return value if isinstance(value, int | str | None) else type(value)


def _tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [] if is_lazy(value) else [local_shard(value)]
    if isinstance(value, dict):
        value = list(value.values())  # in one go: another thread may be adding state
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return []
