"""What is known of the script's optimizers, with equal ones together, and of its iterations."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from compiled_optim._torch.private import local_shard
from compiled_optim.integrations.switch.functions import params_of
from compiled_optim.tool.bench.shapes import byte_count

from .places import Place
from .turns import Turns, Way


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
class Row:
    """All optimizers of one `kind_of`. The sizes are those of the first."""

    name: str
    place: Place | None
    optimizers: int = 0
    tensors: int = 0
    parameter_bytes: int = 0
    state_bytes: int = 0
    narrower_state_bytes: dict[int, int] = field(default_factory=dict)
    # All steps, whichever way they were taken, and the time from each to its optimizer's next.
    steps: Mean = field(default_factory=Mean)
    intervals: Mean = field(default_factory=Mean)
    first_step_seconds: float = 0.0
    recompiles: int = 0
    wraps: set[str] = field(default_factory=set)
    # Why the switch leaves its steps alone.
    not_switched: str | None = None
    # What the checks on its real gradients have found. None means that there has been none.
    same_step: bool | None = None
    can_be_fused: bool = False
    rounds_at_random: bool = False
    has_started: bool = False

    def note_sizes(self, optimizer: Optimizer) -> None:
        params = params_of(optimizer)
        self.tensors, self.parameter_bytes = len(params), byte_count(_tensors_in(params))
        self.state_bytes = state_bytes(optimizer)


class Iterations:
    """The script's time, from its first step on. A part is a `Row`, or the name of a function."""

    def __init__(self) -> None:
        self.seconds = 0.0
        # Those of the first switched iterations, which build kernels and do not count.
        self.warm_up_seconds = 0.0
        self.ways: Counter[Way] = Counter()
        self.calls: Counter[Hashable] = Counter()
        # The calls of the iteration that is under way.
        self.open_calls: Counter[Hashable] = Counter()
        # What a call takes without the switch.
        self.costs: dict[Hashable, Mean] = {}
        # For each iteration, its seconds for each operation that autograd has recorded.
        self.seconds_per_operation: list[float] = []

    def close(self, seconds: float, turns: Turns, operations: int) -> None:
        way = turns.way
        if turns.is_building:
            self.warm_up_seconds += seconds
            return
        self.seconds += seconds
        self.ways[way] += 1
        self.calls += self.open_calls
        if operations and way in (Way.PLAIN, Way.WAITING):
            self.seconds_per_operation.append(seconds / operations)

    def plain_cost(self, part: Hashable) -> float | None:
        return self.costs[part].value if part in self.costs else None


def kind_of(optimizer: Optimizer) -> Hashable:
    """Equal for optimizers that do the same work, as the trials of a sweep over rates do."""
    return type(optimizer), *(
        (
            _form({key: group.get(key) for key in optimizer.defaults}),
            *((_shape_of(param), param.dtype, param.device) for param in group["params"]),
        )
        for group in optimizer.param_groups
    )


def state_bytes(optimizer: Optimizer) -> int:
    return byte_count(_tensors_in(optimizer.state))


def _shape_of(param: Tensor) -> object:
    return None if is_lazy(param) else param.shape


def _form(value: Any) -> object:
    """What of an option may change a step's work: of a real number, only whether it is 0."""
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
