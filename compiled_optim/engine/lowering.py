"""Cuts a rule's graph into stages, each of which becomes one kernel.

Values that are the same for a whole tensor are computed by "tensor" stages, in float64 and out of
the big loop. Values for every element are never kept between passes: each pass recomputes them.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from . import tile_ops
from .geometry import Form
from .kernels import Operand, Source
from .recorder import Ref, shared_sum, unit_sum
from .schedule import schedule
from .scopes import scope

SCOPES = ("tensor", "column", "element")


@dataclass(frozen=True)
class Stage:
    scope: str
    source: Source
    refs: tuple[Ref, ...]

    def named(self, role: str) -> list[Any]:
        return [ref.name for ref in self.refs if ref.role == role]


@dataclass
class _Context:
    form: Form
    compute: torch.dtype
    dtypes: Mapping[Ref, torch.dtype]
    numbers: dict[fx.Node, int] = field(default_factory=dict)
    # The first level at which a finer stage needs each coarser value.
    exports: dict[fx.Node, int] = field(default_factory=dict)

    def number(self, node: fx.Node) -> int:
        return self.numbers.setdefault(node, len(self.numbers))


def lower(
    graph: fx.Graph,
    writes: Mapping[Ref, fx.Node],
    form: Form,
    compute: torch.dtype,
    dtypes: Mapping[Ref, torch.dtype],
) -> tuple[Stage, ...]:
    """`writes` gives the new value of each buffer, and `dtypes` the type of those that persist."""
    taken, ready, last = schedule(graph, list(writes.values()))
    context = _Context(form, compute, dtypes)
    builders: dict[tuple[int, int, str], _Builder] = {}

    def builder(level: int, kind: str, unit: str = "") -> _Builder:
        key = (level, SCOPES.index(kind), unit)
        return builders.setdefault(key, _Builder(context, kind, level))

    # Sums over different units get kernels of their own. In one kernel Inductor would make a loop
    # for each anyway, and pass whole tensors between them.
    for node, level in taken.items():
        if node.target is unit_sum:
            builder(level, "element", str(node.args[1])).take_sum(node)
    # The finest stages go first, since they say which values the coarser ones must export.
    for kind in reversed(SCOPES):
        exports = {node: level for node, level in context.exports.items() if scope(node) == kind}
        written = {ref: node for ref, node in writes.items() if scope(node) == kind}
        final = last
        if kind == "tensor":
            # Finishing early lets the passes that remain follow each other while data is in cache.
            terms = {node: level for node, level in taken.items() if node.target is shared_sum}
            final = max(ready[node] for node in (*exports, *written.values(), *terms))
            for node, level in terms.items():
                builder(level, kind).take_sum(node)
        for node, level in exports.items():
            builder(min(level, final), kind).export(node)
        for ref, node in written.items():
            builder(final, kind).write(ref, node)
    return tuple(builders[key].finish() for key in sorted(builders))


class _Builder:
    def __init__(self, context: _Context, kind: str, level: int) -> None:
        self._outputs: list[tuple[Any, Any]] = []
        self._context, self._kind, self._level = context, kind, level
        self._graph = fx.Graph()
        self._tracer = fx.proxy.GraphAppendingTracer(self._graph)
        self._arguments: dict[Ref, fx.Proxy] = {}
        self._operands: list[Operand] = []
        self._values: dict[fx.Node, Any] = {}

    def finish(self) -> Stage:
        for target, value in self._outputs:
            target.copy_(value)
        self._graph.output(None)
        module = fx.GraphModule({}, self._graph)
        source = Source(module.code, tuple(self._operands), self._kind == "element", module.forward)
        return Stage(self._kind, source, tuple(self._arguments))

    def _argument(self, ref: Ref, dtype: torch.dtype | None = None) -> Any:
        if ref not in self._arguments:
            # FX lists placeholders as parameters in the order they were made, wherever they stand.
            node = self._graph.placeholder(f"operand{len(self._arguments)}")
            self._arguments[ref] = fx.Proxy(node, self._tracer)
            self._operands.append(self._operand(ref, dtype))
        return self._arguments[ref]

    def _exported(self, node: fx.Node) -> Any:
        dtype = node.meta["dtype"]
        ref = Ref(f"{scope(node)}_value", self._context.number(node))
        return self._argument(ref, self._context.compute if dtype.is_floating_point else dtype)

    def export(self, node: fx.Node) -> None:
        self._outputs.append((self._exported(node), self._value(node)))

    def write(self, ref: Ref, node: fx.Node) -> None:
        self._outputs.append((self._argument(ref), self._value(node)))

    def take_sum(self, node: fx.Node) -> None:
        value, number = self._value(node.all_input_nodes[0]), self._context.number(node)
        if node.target is shared_sum:
            target = self._argument(Ref(f"{node.args[1]}_term", number))
            if node.args[1] == "group":
                total = self._call(tile_ops.group_sums, value, self._argument(Ref("group")), target)
            else:
                total = value.sum(0, keepdim=True)
        elif node.args[1] in ("slice", "row"):
            target = self._argument(Ref(f"{node.args[1]}_total", number))
            total = value.sum((3,) if node.args[1] == "row" else (2, 3), keepdim=True)
        elif node.args[1] == "column":
            target, total = (
                self._argument(Ref("column_partial", number)),
                value.sum(1, keepdim=True),
            )
        else:
            target = self._argument(Ref("tensor_partial", number))
            if self._context.form.flat:
                total = self._call(tile_ops.block_sums, value, self._argument(Ref("valid")))
            else:
                total = self._call(tile_ops.tile_sums, value)
        self._outputs.append((target, total))

    def _value(self, node: fx.Node) -> Any:
        if node not in self._values:
            self._values[node] = self._compute(node)
        return self._values[node]

    def _compute(self, node: fx.Node) -> Any:
        context = self._context
        if scope(node) != self._kind:
            context.exports[node] = min(context.exports.get(node, self._level), self._level)
            if scope(node) == "column":
                return self._exported(node)[self._argument(Ref("member"))]
            return self._call(tile_ops.spread, self._exported(node), self._argument(Ref("owner")))
        if node.op == "placeholder":
            return self._load(node.meta["ref"])
        if node.target is shared_sum:
            return self._load(Ref(f"{node.args[1]}_total", context.number(node)))
        if node.target is unit_sum:
            return self._argument(Ref(f"{node.args[1]}_total", context.number(node)))
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._value)  # type: ignore[misc]
        return self._tracer.create_proxy(node.op, node.target, args, kwargs)

    def _load(self, ref: Ref) -> Any:
        if ref.role == "position":
            start, like = self._argument(Ref("start")), self._argument(Ref("weight"))
            return self._call(tile_ops.positions, start, like)
        value = self._argument(ref)
        if ref.role in ("hyper", "group_total"):
            return self._call(tile_ops.pick, value, self._argument(Ref("group")))
        if ref.role in ("given", "all_total"):
            return value.expand_as(self._argument(Ref("group")))
        if ref.role == "active":
            return value
        return value.to(torch.float64 if self._kind == "tensor" else self._context.compute)

    def _operand(self, ref: Ref, dtype: torch.dtype | None) -> Operand:
        context = self._context
        tile = context.form.symbols
        tiles = "members" if self._kind == "column" else "tiles"
        dtype = dtype or context.dtypes.get(ref)
        match ref.role:
            case "weight" | "grad" | "element_state":
                return Operand(dtype or context.compute, tile)
            case "column_state" | "column_total" | "column_value":
                return Operand(dtype or context.compute, ("members", 1, *tile[2:]))
            case "slice_total":
                return Operand(context.compute, (*tile[:2], 1, 1))
            case "row_total":
                return Operand(context.compute, (*tile[:3], 1))
            case "column_partial":
                return Operand(context.compute, ("tiles", 1, *tile[2:]))
            case "owner" | "member" | "valid" | "start":
                return Operand(torch.int32, (tiles,))
            case "tensor_partial":
                return Operand(torch.float64, (tiles,))
            case "hyper" | "group_term" | "group_total":
                return Operand(torch.float64, ("groups",))
            case "given" | "all_term" | "all_total":
                return Operand(torch.float64, (1,))
            case "group":
                return Operand(torch.int32, ("tensors",))
            case "active":
                return Operand(torch.bool, ("tensors",))
        return Operand(dtype or torch.float64, ("tensors",))

    def _call(self, function: Callable[..., Any], *args: Any) -> Any:
        return self._tracer.create_proxy("call_function", function, args, {})
