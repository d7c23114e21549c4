"""Records what a rule does to its symbolic `Step` as an FX graph."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast, get_args

import torch
from torch import Tensor, fx

from compiled_optim.devices import Arithmetic
from compiled_optim.rules.step import FullStep, Initial, MatrixState, Per, Unit

from . import draws, markers
from .call_recorder import AsMatrices, MatrixCallRecorder
from .calls import running
from .codes import Coding
from .mistakes import at, current_line
from .noise import key_of, random_bits
from .operands import ACTIVE, GRAD, POSITION, SHARD, WEIGHT, Ref, Role, step_input_ref
from .precision import compute_dtype
from .scopes import lies_within
from .setting import Setting
from .state_recorder import StateRecorder
from .step_graph import StepGraph
from .tracing import unit_of


class Recorder(FullStep):
    """The `x` that a rule gets. It checks each call, and hands it to one of three parts.

    `graph` has the inputs and the group's values, `states` has the state that the rule declares,
    and `matrix_calls` has its calls of matrix functions.
    """

    def __init__(
        self,
        setting: Setting,
        dtype: torch.dtype,
        arithmetic: Arithmetic,
        codings: Mapping[str, Coding],
        defaults: dict[str, Any],
    ) -> None:
        self.dtype = dtype.to_real()
        self.is_complex = dtype.is_complex
        self.device_type, self.widest, self.has_bf16 = arithmetic
        self.prefix = ""
        self.graph = StepGraph(setting, dtype, self.widest, defaults)
        self.states = StateRecorder(self.graph, codings)
        self.matrix_calls = MatrixCallRecorder(self, self.graph, self.states)
        # The numbers that this step leaves for the next.
        self.next_inputs: dict[str, Tensor] = {}
        # The condition under which the step must write nothing, if there is one.
        self.skip: Tensor | None = None
        self.reads_listing = False
        # The function being recorded, and for each sum over tensors, who took it and where.
        self.author: Any = None
        self.exchanges: list[Any] = []
        self._draw_count = 0
        self.weight = self.stored_before = self.graph.leaf(WEIGHT)
        self.grad = self.unclipped = self.graph.leaf(GRAD)

    @property
    def ndim(self) -> int:
        return self.graph.ndim

    @property
    def shape(self) -> tuple[int, ...]:
        return cast(tuple[int, ...], self.graph.ask("shape", "whole"))

    @property
    def listed(self) -> Tensor:
        # The engine marks what a sparse gradient leaves out by −0, which costs no memory.
        self.reads_listing = True
        return (self.graph.leaf(GRAD) != 0) | (1 / self.graph.leaf(GRAD) > 0)

    def hyper(self, name: str) -> Any:
        return self.graph.hyper(name)

    def awaited(self, name: str) -> Tensor:
        return self.graph.unchecked_hyper(name)

    def option(self, name: str, default: Any = None) -> Any:
        return self.graph.option(name, default)

    def has(self, name: str) -> bool:
        return self.graph.has(name)

    def ever_nonzero(self, name: str) -> bool:
        return cast(bool, self.graph.ask("nonzero", name))

    def replace_hyper(self, name: str, value: Tensor) -> None:
        self.graph.replace_hyper(name, value)

    def step_input(self, name: str) -> Tensor:
        return self.graph.leaf(step_input_ref(name))

    def set_next_input(self, name: str, value: Tensor) -> None:
        if self.skip is not None:
            value = torch.where(self.skip, self.step_input(name), value)
        self.next_inputs[name] = value

    def skip_if(self, condition: Tensor) -> None:
        self.skip = condition

    def state(
        self,
        name: str,
        per: Per = "element",
        initial: float | Tensor = 0.0,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        if per not in get_args(Per):
            raise ValueError(at(f"state is kept per one of {get_args(Per)}, not {per!r}"))
        return self.states.declare(self.prefix + name, per, initial, dtype)

    def store(self, **values: Tensor) -> None:
        for name, value in values.items():
            self.states.store(self.prefix + name, value)

    def count(self, name: str = "step", per: str = "tensor") -> Tensor:
        if per not in ("tensor", "group", "optimizer"):
            raise ValueError(at(f"a count is per 'tensor', 'group' or 'optimizer', not {per!r}"))
        return self.states.count(self.prefix + name, per)

    def is_fresh(self, name: str, writes: Tensor | None = None) -> Tensor:
        return self.states.is_fresh(self.prefix + name, writes)

    def resolution(self, name: str) -> float:
        return self.states.resolution(self.prefix + name)

    def sum(self, value: Tensor, per: Unit = "tensor") -> Tensor:
        return self._reduce(value, per, "sum")

    def max(self, value: Tensor, per: Unit = "tensor") -> Tensor:
        return self._reduce(value, per, "max")

    def mean(self, value: Tensor, per: Unit = "tensor") -> Tensor:
        total = self.sum(value, per)
        unit = unit_of(value)
        if unit == "element":
            return total * (1 / self.size(per))
        term = "matrix" if unit == "slice" and "matrix" in self.graph.units else unit
        return total * (self.size(cast(Unit, term)) / self.size(per))

    def size(self, per: Unit = "tensor") -> Tensor:
        if per not in get_args(Unit):
            raise ValueError(at(f"a unit is one of {get_args(Unit)}, not {per!r}"))
        size = self.graph.leaf(
            Ref(Role.SIZE, "tensor" if per == "tensor" or self.ndim < 2 else per)
        )
        return 2 * size if self.is_complex else size  # a rule sees each part as an element

    def sum_over_tensors(self, value: Tensor, per: str = "all") -> Tensor:
        if per not in ("all", "group"):
            raise ValueError(at(f"tensors are summed per 'all' or 'group', not {per!r}"))
        term = torch.where(self.graph.leaf(ACTIVE, torch.bool), value, 0.0)
        if unit_of(term) != "tensor":
            raise TypeError(at("x.sum_over_tensors takes one number a tensor, such as an x.sum"))
        place = (self.author, current_line(), per)
        earlier_sums_there = sum(other == place for other, _ in self.exchanges)
        self.exchanges.append((place, earlier_sums_there))
        return self.graph.mark(markers.shared_sum, term, per, len(self.exchanges) - 1)

    def uniform(self, per: str = "element") -> Tensor:
        return draws.uniform(self._random_bits(per), compute_dtype(self.dtype))

    def normal(self, per: str = "element") -> Tensor:
        return draws.normal(self._random_bits(per), compute_dtype(self.dtype))

    def noise(self) -> draws.NoiseOperand:
        return draws.NoiseOperand(self._next_key())

    def _random_bits(self, per: str) -> Tensor:
        if per not in ("element", "tensor"):
            raise ValueError(at(f"noise is drawn per 'element' or 'tensor', not {per!r}"))
        key = self._next_key()
        if per == "tensor":
            return key
        # Positions start again in each shard.
        return random_bits(
            key_of(key, self.graph.leaf(SHARD)), self.graph.leaf(POSITION, torch.int32)
        )

    def _next_key(self) -> Tensor:
        if running.get() is not None:
            raise TypeError("a matrix function draws from its operand x.noise(), and not from x")
        key = self.states.key_for_draw(self._draw_count)
        self._draw_count += 1
        return key

    def map_matrices(
        self,
        function: Callable[[Tensor], Tensor],
        value: Tensor,
        dtype: torch.dtype | None = None,
        *,
        stack: bool = True,
        shared: bool = False,
    ) -> Tensor:
        if self.ndim < 2:
            raise ValueError(at(f"x.map_matrices needs matrices, not a tensor of rank {self.ndim}"))
        if not callable(function) or not isinstance(value, fx.Proxy) or unit_of(value) != "element":
            raise TypeError(at("x.map_matrices takes a function and a value for every element"))
        stack = stack and self.ndim == 3
        return self.batched(AsMatrices(function), value, dtype=dtype, shared=shared, stack=stack)

    def matrix_state(
        self,
        name: str,
        shape: Sequence[int],
        initial: Initial = 0.0,
        dtype: torch.dtype | None = None,
    ) -> MatrixState:
        return self.matrix_calls.declare(self.prefix + name, shape, initial, dtype)

    def batched(
        self,
        function: Callable[..., Any],
        *operands: Any,
        results: int = 1,
        into: Any = (),
        dtype: torch.dtype | None = None,
        when: Callable[[int], bool] | None = None,
        shared: bool = False,
        stack: bool = False,
    ) -> Any:
        found = self.matrix_calls.in_step(
            function, operands, results, into, dtype, when, shared, stack, self.skip
        )
        return found[0] if results == 1 else tuple(found)

    def between_steps(
        self,
        function: Callable[..., Any],
        *operands: Any,
        into: Any,
        when: Callable[[int], bool],
        shared: bool = False,
    ) -> None:
        self.matrix_calls.between_steps(function, operands, into, when, shared)

    def _reduce(self, value: Tensor, per: Unit, kind: str) -> Tensor:
        unit = self.graph.use_unit(per)
        terms = unit_of(value) if isinstance(value, fx.Proxy) else "tensor"
        if terms == "tensor" or not lies_within(terms, unit):
            raise TypeError(
                at(
                    f"a {kind} over each {per} takes a value for every element, or for every part "
                    f"of a {per}, not one for every {terms}"
                )
            )
        if terms == unit:
            return value
        if terms == "column":
            # Columns span tiles, so each of their elements adds its share.
            share = 1 / self.size("column") if kind == "sum" else 1
            value = torch.ones_like(self.weight) * (value * share)
        return self.graph.mark(markers.reduction, value, unit, kind)
