"""Records what a rule does to its symbolic `Step` as an FX graph."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast, get_args

import torch
from torch import Tensor, fx

from compiled_optim.devices import Arithmetic
from compiled_optim.rules.step import FullStep, Initial, MatrixState, Per, Unit

from . import draws, markers
from .callouts import AsMatrices, Callouts
from .calls import running
from .codes import Coding
from .keeper import Keeper
from .mistakes import at, current_line
from .noise import key_of, random_bits
from .operands import ACTIVE, GRAD, POSITION, SHARD, WEIGHT, Ref, Role, given, hyper_ref
from .precision import compute_dtype
from .scopes import lies_within
from .setting import Answers, Setting
from .tracing import Tracer, unit_of

# Each can cost a pass over the weights, and a kernel to build.
MOST_SUMS = 100


class Recorder(FullStep):
    def __init__(
        self,
        setting: Setting,
        dtype: torch.dtype,
        arithmetic: Arithmetic,
        codings: Mapping[str, Coding],
    ) -> None:
        self.dtype, self.is_complex = dtype.to_real(), dtype.is_complex
        self.device_type, self.widest, self.has_bf16 = arithmetic
        self.prefix = ""
        self.defaults: dict[str, Any] = {}
        self.graph = fx.Graph()
        self.answers: Answers = {}
        self.carried: dict[str, Tensor] = {}
        self.units: set[str] = set()
        self.skip: Tensor | None = None
        self.reads_listing = False
        # The function being recorded, and for each sum over tensors, who took it and where.
        self.author: Any = None
        self.exchanges: list[Any] = []
        self.keeper, self.callouts = Keeper(self, codings), Callouts(self)
        self._setting, self._marks, self._draws = setting, 0, 0
        self._tracer = Tracer(self.graph)
        self._leaves: dict[Ref, Tensor] = {}
        self._replaced: dict[str, Tensor] = {}
        self.weight = self.stored_before = self.leaf(WEIGHT)
        self.grad = self.unclipped = self.leaf(GRAD)

    def leaf(self, ref: Ref, dtype: torch.dtype = torch.float64) -> Tensor:
        """Only the kind of `dtype` counts: each stage reads floats in its own precision."""
        if ref not in self._leaves:
            node = self.graph.placeholder(f"leaf{len(self._leaves)}")
            node.meta.update(ref=ref, dtype=torch.float64 if dtype.is_floating_point else dtype)
            self._leaves[ref] = cast(Tensor, self._tracer.proxy(node))
        return self._leaves[ref]

    def ask(self, *question: Any) -> Any:
        if (function := running.get()) is not None:
            return function.answer(question)
        self.answers[question] = self._setting.answer(question)
        return self.answers[question]

    def unit(self, per: str) -> str:
        """What kernels call a unit of this parameter. The form learns that it is in use."""
        if per not in get_args(Unit):
            raise ValueError(at(f"a unit is one of {get_args(Unit)}, not {per!r}"))
        if per == "tensor" or self.ndim < 2 or (per == "matrix" and self.ndim == 2):
            return "tensor"
        # As in a 1 × 1 convolution. Without a sum, its elements vectorise.
        dims = {"row": [-1], "matrix_column": [-2], "matrix": [-1, -2]}.get(per)
        if dims and all(self.ask("shape", "is one", dim) for dim in dims):
            return "element"
        per = "column" if per == "matrix_column" and self.ndim == 2 else per
        self.units.add(per)
        by_first, by_last = ({"slice", "column"}, {"matrix", "matrix_column"})
        if self.ndim > 3 and self.units & by_first and self.units & by_last:
            raise ValueError(at(f"a {self.ndim}-D tensor cannot be cut into {sorted(self.units)}"))
        return "slice" if per == "matrix" else per

    @property
    def ndim(self) -> int:
        return cast(int, self.ask("shape", "ndim"))

    @property
    def shape(self) -> tuple[int, ...]:
        return cast(tuple[int, ...], self.ask("shape", "whole"))

    @property
    def listed(self) -> Tensor:
        # The engine marks what a sparse gradient leaves out by −0, which costs no memory.
        self.reads_listing = True
        return (self.leaf(GRAD) != 0) | (1 / self.leaf(GRAD) > 0)

    def hyper(self, name: str) -> Any:
        if (function := running.get()) is not None:
            if name in self._replaced:
                raise ValueError(f"a wrapper changes {name}: pass it as an operand of x.batched")
            return function.hyper(name)
        if name in self._replaced:
            return self._replaced[name]
        if not self.has(name):
            lack = "sets to None" if name in self._setting.group else "does not set"
            raise ValueError(at(f"the rule needs {name}, which the parameter group {lack}"))
        items = self.ask("items", name)
        if items is None:
            return self.leaf(hyper_ref(name))
        return tuple(self.leaf(hyper_ref(name, i)) if it else None for i, it in enumerate(items))

    def awaited(self, name: str) -> Tensor:
        return self._replaced[name] if name in self._replaced else self.leaf(hyper_ref(name))

    def option(self, name: str, default: Any = None) -> Any:
        return self.ask("option", name, self.defaults.get(name, default))

    def has(self, name: str) -> bool:
        return cast(bool, self.ask("has", name))

    def ever_nonzero(self, name: str) -> bool:
        return cast(bool, self.ask("nonzero", name))

    def replace_hyper(self, name: str, value: Tensor) -> None:
        self._replaced[name] = value

    def given(self, name: str) -> Tensor:
        return self.leaf(given(name))

    def carry(self, name: str, value: Tensor) -> None:
        skip = self.skip
        self.carried[name] = value if skip is None else torch.where(skip, self.given(name), value)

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
        return self.keeper.declare(self.prefix + name, per, initial, dtype)

    def store(self, **values: Tensor) -> None:
        for name, value in values.items():
            self.keeper.store(self.prefix + name, value)

    def count(self, name: str = "step", per: str = "tensor") -> Tensor:
        if per not in ("tensor", "group", "optimizer"):
            raise ValueError(at(f"a count is per 'tensor', 'group' or 'optimizer', not {per!r}"))
        return self.keeper.count(self.prefix + name, per)

    def is_fresh(self, name: str, writes: Tensor | None = None) -> Tensor:
        return self.keeper.is_fresh(self.prefix + name, writes)

    def resolution(self, name: str) -> float:
        return self.keeper.resolution(self.prefix + name)

    def sum(self, value: Tensor, per: Unit = "tensor") -> Tensor:
        return self._reduce(value, per, "sum")

    def max(self, value: Tensor, per: Unit = "tensor") -> Tensor:
        return self._reduce(value, per, "max")

    def mean(self, value: Tensor, per: Unit = "tensor") -> Tensor:
        total, unit = self.sum(value, per), unit_of(value)
        if unit == "element":
            return total * (1 / self.size(per))
        term = "matrix" if unit == "slice" and "matrix" in self.units else unit
        return total * (self.size(cast(Unit, term)) / self.size(per))

    def size(self, per: Unit = "tensor") -> Tensor:
        if per not in get_args(Unit):
            raise ValueError(at(f"a unit is one of {get_args(Unit)}, not {per!r}"))
        size = self.leaf(Ref(Role.SIZE, "tensor" if per == "tensor" or self.ndim < 2 else per))
        return 2 * size if self.is_complex else size  # a rule sees each part as an element

    def sum_over_tensors(self, value: Tensor, per: str = "all") -> Tensor:
        if per not in ("all", "group"):
            raise ValueError(at(f"tensors are summed per 'all' or 'group', not {per!r}"))
        term = torch.where(self.leaf(ACTIVE, torch.bool), value, 0.0)
        if unit_of(term) != "tensor":
            raise TypeError(at("x.sum_over_tensors takes one number a tensor, such as an x.sum"))
        place = (self.author, current_line(), per)
        self.exchanges.append((place, sum(other == place for other, _ in self.exchanges)))
        return self.mark(markers.shared_sum, term, per, len(self.exchanges) - 1)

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
        return random_bits(key_of(key, self.leaf(SHARD)), self.leaf(POSITION, torch.int32))

    def _next_key(self) -> Tensor:
        if running.get() is not None:
            raise TypeError("a matrix function draws from its operand x.noise(), and not from x")
        self._draws += 1
        return self.keeper.key_for_draw(self._draws - 1)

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
        return self.callouts.declare(self.prefix + name, shape, initial, dtype)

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
        found = self.callouts.in_step(function, operands, results, into, dtype, when, shared, stack)
        return found[0] if results == 1 else tuple(found)

    def between_steps(
        self,
        function: Callable[..., Any],
        *operands: Any,
        into: Any,
        when: Callable[[int], bool],
        shared: bool = False,
    ) -> None:
        self.callouts.between_steps(function, operands, into, when, shared)

    def _reduce(self, value: Tensor, per: Unit, kind: str) -> Tensor:
        unit = self.unit(per)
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
        return self.mark(markers.reduction, value, unit, kind)

    def mark(self, marker: Callable[..., Any], *args: Any) -> Tensor:
        self._marks += 1
        if self._marks > MOST_SUMS:
            what = "sums, maxima and matrix functions"
            raise ValueError(at(f"a rule may have at most {MOST_SUMS} {what}"))
        return cast(Tensor, self._tracer.create_proxy("call_function", marker, args, {}))
