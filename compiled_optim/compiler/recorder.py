"""Records what a rule does to its symbolic `Step` as an FX graph."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NoReturn, cast

import torch
from torch import Tensor, fx

from ..rules.step import FullStep, Unit
from .operands import ACTIVE, GRAD, WEIGHT, Ref, Role, given


@dataclass(frozen=True)
class StateSpec:
    per: str
    initial: float = 0.0
    is_count: bool = False
    # For a flag that a checkpoint may leave out: the key whose presence sets it.
    implied_by: str | None = None
    # Whether a checkpoint from elsewhere may lack it.
    optional: bool = False


SHAPE_QUESTIONS = (("ndim",), ("rows of one",))


@dataclass(frozen=True)
class Setting:
    """All that a rule may branch on."""

    group: Mapping[str, Any]
    shape: Sequence[int]
    nonzero: Callable[[str], bool]

    def answer(self, question: tuple[Any, ...]) -> Any:
        match question:
            case ("ndim",):
                return len(self.shape)
            case ("rows of one",):
                return self.shape[-1] == 1
            case ("has", name):
                return name in self.group
            case ("option", name, default):
                return self.group.get(name, default)
            case ("length", name):
                value = self.group.get(name)
                return len(value) if isinstance(value, Sequence) else None
        return self.nonzero(question[1])


def unit_sum(value: Tensor, unit: str) -> NoReturn:
    """Marks a sum over a unit in the graph."""
    raise NotImplementedError


def shared_sum(value: Tensor, per: str, exchange: int) -> NoReturn:
    """Marks a sum over tensors in the graph. Those with one `exchange` happen together."""
    raise NotImplementedError


class _Tracer(fx.proxy.GraphAppendingTracer):
    def to_bool(self, obj: fx.Proxy) -> NoReturn:
        raise TypeError("a rule cannot branch on a tensor's value: use torch.where, or an option")

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, Tensor):
            raise TypeError("a rule cannot use a tensor from outside: use a number, or x.hyper")
        return super().create_arg(a)


class Recorder(FullStep):
    def __init__(self, setting: Setting) -> None:
        self.graph = fx.Graph()
        self.answers: dict[tuple[Any, ...], Any] = {}
        self.states: dict[str, StateSpec] = {}
        self.stored: dict[str, Tensor] = {}
        self.carried: dict[str, Tensor] = {}
        self.units: set[str] = set()
        self.skip: Tensor | None = None
        self._setting = setting
        self._tracer = _Tracer(self.graph)
        self._leaves: dict[Ref, Tensor] = {}
        self._replaced: dict[str, Tensor] = {}
        self._exchanges = 0
        self.weight, self.grad = self.leaf(WEIGHT), self.leaf(GRAD)

    def leaf(self, ref: Ref) -> Tensor:
        if ref not in self._leaves:
            node = self.graph.placeholder(f"leaf{len(self._leaves)}")
            node.meta["ref"] = ref
            self._leaves[ref] = cast(Tensor, fx.Proxy(node, self._tracer))
        return self._leaves[ref]

    def declare(self, name: str, spec: StateSpec) -> Tensor:
        if spec.per == "column":
            self.units.add("column")
        per = self.states.setdefault(name, spec).per
        return self.leaf(Ref(Role.STATE, name, per))

    @property
    def ndim(self) -> int:
        return cast(int, self._ask("ndim"))

    def hyper(self, name: str) -> Any:
        if name in self._replaced:
            return self._replaced[name]
        if self._setting.group.get(name) is None:
            raise ValueError(f"the rule needs {name}, which the parameter group does not set")
        length = self._ask("length", name)
        if length is None:
            return self.leaf(Ref(Role.HYPER, (name, None), "group"))
        return tuple(self.leaf(Ref(Role.HYPER, (name, item), "group")) for item in range(length))

    def option(self, name: str, default: Any = None) -> Any:
        return self._ask("option", name, default)

    def has(self, name: str) -> bool:
        return cast(bool, self._ask("has", name))

    def ever_nonzero(self, name: str) -> bool:
        return cast(bool, self._ask("nonzero", name))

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
        per: Literal["element", "tensor", "column"] = "element",
        initial: float = 0.0,
    ) -> Tensor:
        if per not in ("element", "tensor", "column"):
            raise ValueError(f"state is kept per 'element', 'tensor' or 'column', not {per!r}")
        return self.declare(name, StateSpec(self._unit(per) if per == "column" else per, initial))

    def store(self, **values: Tensor) -> None:
        for name in values.keys() - self.states.keys():
            raise ValueError(f"the rule stores {name!r} without declaring it by x.state({name!r})")
        self.stored.update(values)

    def count(self, name: str = "step") -> Tensor:
        self.stored[name] = self.declare(name, StateSpec("tensor", is_count=True)) + 1
        return self.stored[name]

    def is_fresh(self, name: str, writes: Tensor) -> Tensor:
        flag = f"{name}_written"
        written = self.declare(flag, StateSpec("tensor", implied_by=name, optional=True))
        self.stored[flag] = torch.where(writes, 1.0, written)
        return written == 0

    def sum(self, value: Tensor, per: Unit = "tensor") -> Tensor:
        unit = self._unit(per)
        if unit == "row" and self._ask("rows of one"):
            # As in a 1 × 1 convolution. Without the sum, its elements vectorise.
            return value
        if unit != "tensor":
            self.units.add(unit)
        return self._mark(unit_sum, value, unit)

    def size(self, per: Unit = "tensor") -> Tensor:
        return self.leaf(Ref(Role.SIZE, self._unit(per)))

    def sum_over_tensors(self, *values: Tensor, per: Literal["group", "all"]) -> tuple[Tensor, ...]:
        self._exchanges += 1
        active = self.leaf(ACTIVE)
        terms = [torch.where(active, value, 0.0) for value in values]
        return tuple(self._mark(shared_sum, term, per, self._exchanges) for term in terms)

    def _ask(self, *question: Any) -> Any:
        self.answers[question] = self._setting.answer(question)
        return self.answers[question]

    def _mark(self, marker: Callable[..., Any], *args: Any) -> Tensor:
        return cast(Tensor, self._tracer.create_proxy("call_function", marker, args, {}))

    def _unit(self, per: str) -> str:
        if per not in ("tensor", "slice", "row", "column"):
            raise ValueError(f"a unit is 'tensor', 'slice', 'row' or 'column', not {per!r}")
        return "tensor" if per == "tensor" or self.ndim < 2 else per
