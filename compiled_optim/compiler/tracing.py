"""The symbolic tensors that a rule computes with. Each operation is checked as it is written."""

from typing import Any, NoReturn, cast

import torch
from torch import Tensor, fx

from .mistakes import at
from .operands import Ref
from .scopes import annotate

# In a whole step: the rule, its wrappers and the rounding.
MOST_OPERATIONS = 2000
_QUESTIONS = {
    "dtype": "x.dtype, or torch.where and torch.zeros_like",
    "device": "x.device_type, or torch.zeros_like",
    "shape": "x.size or x.ndim",
    "ndim": "x.ndim",
}
# Operations that scale an operand by a keyword, which torch wants as a Python number.
_SCALED = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}


class Symbol(fx.Proxy):
    def __getattr__(self, name: str) -> Any:
        if name in _QUESTIONS:
            raise TypeError(at(f"a rule cannot read a value's `{name}`: use {_QUESTIONS[name]}"))
        return super().__getattr__(name)

    def __float__(self) -> NoReturn:
        advice = "use its methods, as `value.sqrt()` for `math.sqrt(value)`, or x.option"
        raise TypeError(at(f"a rule's value is a tensor, not a Python number: {advice}"))

    __int__ = __index__ = __float__

    def __bool__(self) -> NoReturn:
        advice = "use torch.where, torch.maximum or an option"
        raise TypeError(at(f"a rule cannot branch on a tensor's value: {advice}"))


class Tracer(fx.proxy.GraphAppendingTracer):
    def proxy(self, node: fx.Node) -> Symbol:
        if len(self.graph.nodes) > MOST_OPERATIONS:
            raise ValueError(at(f"a rule may have at most {MOST_OPERATIONS:,} operations"))
        annotate(node)
        return Symbol(node, self)

    def create_proxy(self, kind: str, target: Any, args: Any, kwargs: Any, **rest: Any) -> Any:  # type: ignore[override]
        keyword = _SCALED.get(getattr(target, "__name__", target))
        if isinstance(kwargs.get(keyword), fx.Proxy) and len(args) > 1:
            kwargs = dict(kwargs)
            args = (args[0], kwargs.pop(keyword) * args[1], *args[2:])
        return super().create_proxy(kind, target, args, kwargs, **rest)

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, torch.Tensor):
            raise TypeError(at("a rule cannot use a tensor from outside: use a number, or x.hyper"))
        return super().create_arg(a)


def is_symbol(value: object) -> bool:
    return isinstance(value, fx.Proxy)


def node_of(value: Tensor) -> fx.Node:
    return cast(fx.Proxy, value).node


def unit_of(value: Tensor) -> str:
    return cast(str, node_of(value).meta["unit"])


def as_computed(value: Tensor, compute: torch.dtype) -> Tensor:
    """A float32 value as one more of the rule's floats, whose samples are all float64."""
    result = value if compute == torch.float32 else value.to(compute)
    node = node_of(result)
    node.meta.update(sample=node.meta["sample"].double(), dtype=torch.float64)
    return result


def sources_of(value: Tensor) -> set[Ref]:
    """The operands whose values it depends on. `zeros_like` and its kin take only a shape."""
    needed = {node_of(value)}
    for node in reversed(node_of(value).graph.nodes):
        if node in needed and not getattr(node.target, "__name__", "").endswith("_like"):
            needed.update(node.all_input_nodes)
    return {node.meta["ref"] for node in needed if node.op == "placeholder"}
