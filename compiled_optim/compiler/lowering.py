"""Cuts a rule's graph into stages: elementwise functions, with the sums left between them.

Values that are the same for a whole tensor are computed by "tensor" stages, in float64 and out of
the big loop. Values for every element are never kept between passes: each pass recomputes them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import fx

from .markers import matrix_call, matrix_result, reduction, shared_sum
from .operands import ACTIVE, POSITION, WITHIN_TILE, Operand, Ref, Role
from .schedule import pass_of, schedule
from .scopes import scope

SCOPES = ("tensor", "column", "element", "matrix")
_MARKERS = (reduction, shared_sum, matrix_result)


@dataclass(frozen=True)
class Stage:
    """`forward(self, *inputs)`, in `code`, returns the outputs. For a sum it returns the terms.

    A "matrix" stage has no code: it runs the program's matrix function number `call`.
    """

    scope: str
    code: str
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    graph: fx.Graph = field(compare=False)
    # Whether what it calls sums are maxima.
    is_max: bool = False
    call: int = 0

    def sums(self, unit: str) -> list[Ref]:
        return [ref for ref, _ in self.outputs if ref.role is Role.SUM and ref.unit == unit]


@dataclass
class _Context:
    """What the stages of one program share: the operands through which they pass values."""

    compute: torch.dtype
    widest: torch.dtype
    dtypes: Mapping[Ref, torch.dtype]
    numbers: dict[fx.Node, int] = field(default_factory=dict)
    # The first level at which a finer stage needs each coarser value.
    exports: dict[fx.Node, int] = field(default_factory=dict)

    def stored(self, ref: Ref) -> Operand:
        fixed = {ACTIVE: torch.bool, POSITION: torch.int32}
        return Operand(ref, self.dtypes.get(ref) or fixed.get(ref, self.widest))

    def exported(self, node: fx.Node) -> Operand:
        dtype = node.meta["dtype"]
        ref = Ref(Role.VALUE, self._number(node), scope(node))
        return Operand(ref, self.compute if dtype.is_floating_point else dtype)

    def total(self, node: fx.Node) -> Operand:
        if node.target is matrix_result:
            call, index = cast(Any, node.args)
            return cast(Operand, call.meta["results"][index])
        _, first, second = cast(Any, node.args)
        if node.target is shared_sum:
            return Operand(Ref(Role.SHARED, second, first), self.widest)
        dtype = self.widest if scope(node) == "tensor" else self.compute
        return Operand(Ref(Role.SUM, (second, self._number(node)), first), dtype)

    def _number(self, node: fx.Node) -> int:
        return self.numbers.setdefault(node, len(self.numbers))


def lower(
    graph: fx.Graph,
    writes: Mapping[Ref, fx.Node],
    compute: torch.dtype,
    widest: torch.dtype,
    dtypes: Mapping[Ref, torch.dtype],
) -> tuple[Stage, ...]:
    """`writes` gives the new value of each buffer, and `dtypes` the type of those that persist."""
    taken, ready, last = schedule(graph, writes)
    context = _Context(compute, widest, dtypes)
    builders: dict[tuple[int, int, tuple[str, ...]], _Builder] = {}

    def builder(level: int, kind: str, *purpose: str) -> _Builder:
        key = (level, SCOPES.index(kind), purpose)
        return builders.setdefault(key, _Builder(context, kind, level))

    # Sums over different units get stages of their own. In one kernel Inductor would make a loop
    # for each anyway, and pass whole tensors between them.
    for node, level in taken.items():
        if node.target is reduction:
            purpose = pass_of(node) if level < last else ()
            builder(level, "element", *purpose).take_sum(node)
        elif node.target is matrix_call:
            for operand, value in node.meta["fills"]:
                builder(level, operand.ref.unit).put(operand, value)
            builder(level, "matrix", f"{node.meta['number']:03}").call(node)
    # All elements of a row read its state, which therefore changes after the last pass.
    for ref, node in writes.items():
        if ref.unit in WITHIN_TILE:
            builder(last + 1, "element", ref.unit).put(context.stored(ref), node)
    # The finest stages go first, since they say which values the coarser ones must export.
    for kind in reversed(SCOPES[:-1]):
        exports = {node: level for node, level in context.exports.items() if scope(node) == kind}
        # A block never spans two tiles, so its scale is written in the same pass as its codes.
        units = (kind, "block") if kind == "element" else (kind,)
        written = {ref: node for ref, node in writes.items() if ref.unit in units}
        final = last
        if kind == "tensor":
            # Finishing early saves a stage.
            terms = {node: level for node, level in taken.items() if node.target is shared_sum}
            final = max((ready[node] for node in (*exports, *written.values(), *terms)), default=0)
            if any(node.target is matrix_call for node in taken):
                # Nothing is written before a user's function, which may raise.
                final = max(final, last)
            for node, level in terms.items():
                builder(level, kind).take_sum(node)
        for node, level in exports.items():
            builder(min(level, final), kind).put(context.exported(node), node)
        for ref, node in written.items():
            builder(final, kind).put(context.stored(ref), node)
    return tuple(builders[key].finish() for key in sorted(builders))


class _Builder:
    """Copies the nodes that one stage needs out of the rule's graph."""

    def __init__(self, context: _Context, kind: str, level: int) -> None:
        self._context = context
        self._kind = kind
        self._level = level
        self._graph = fx.Graph()
        self._inputs: dict[Operand, fx.Node] = {}
        self._outputs: dict[Operand, fx.Node] = {}
        self._values: dict[fx.Node, fx.Node] = {}
        self._is_max = False
        self._call = 0

    def finish(self) -> Stage:
        self._graph.output(tuple(self._outputs.values()))
        code = self._graph.python_code("self").src
        return Stage(
            scope=self._kind,
            code=code,
            inputs=tuple(self._inputs),
            outputs=tuple(self._outputs),
            graph=self._graph,
            is_max=self._is_max,
            call=self._call,
        )

    def call(self, node: fx.Node) -> None:
        self._call = node.meta["number"]
        for operand in node.meta["results"]:
            self._outputs[operand] = self._read(operand)

    def put(self, operand: Operand, node: fx.Node) -> None:
        self._outputs[operand] = self._value(node)

    def take_sum(self, node: fx.Node) -> None:
        self._is_max = node.target is reduction and node.args[2] == "max"
        self.put(self._context.total(node), node.all_input_nodes[0])

    def _value(self, node: fx.Node) -> Any:
        # Without recursion, which a long rule would exhaust.
        waiting = [] if node in self._values else [node]
        while waiting:
            last = waiting[-1]
            is_inline = scope(last) == self._kind and last.target not in _MARKERS
            sources = (n for n in last.all_input_nodes if is_inline and n not in self._values)
            if source := next(sources, None):
                waiting.append(source)
            else:
                self._values[last] = self._compute(waiting.pop())
        return self._values[node]

    def _compute(self, node: fx.Node) -> fx.Node:
        context = self._context
        if scope(node) != self._kind:
            context.exports[node] = min(context.exports.get(node, self._level), self._level)
            return self._read(context.exported(node))
        if node.op == "placeholder":
            return self._read(context.stored(node.meta["ref"]))
        if node.target in _MARKERS:
            return self._read(context.total(node))
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._value)  # type: ignore[misc]
        return self._graph.create_node(node.op, node.target, args, kwargs)

    def _read(self, operand: Operand) -> fx.Node:
        # FX lists placeholders as parameters in the order they were made, wherever they stand.
        node = self._inputs[operand] = self._graph.placeholder(f"operand{len(self._inputs)}")
        wanted = self._context.widest if self._kind == "tensor" else self._context.compute
        if operand.dtype.is_floating_point and operand.dtype != wanted:
            return self._graph.call_method("to", (node, wanted))
        return node
