"""A stage as an eager function that writes its results, in few passes over its operands."""

import functools
import operator
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from compiled_optim.compiler.lowering import Stage
from compiled_optim.compiler.operands import Ref, Role
from compiled_optim.compiler.scopes import sample_of

# The operations that can be told where to put their result.
_WITH_OUT: dict[Any, Callable[..., Tensor]] = {
    operator.add: torch.add,
    operator.sub: torch.sub,
    operator.mul: torch.mul,
    operator.truediv: torch.div,
    operator.neg: torch.neg,
    "sqrt": torch.sqrt,
    torch.addcmul: torch.addcmul,
    torch.addcdiv: torch.addcdiv,
}
_MOST_SCRATCH = 4
_FUSED = {operator.mul: torch.addcmul, operator.truediv: torch.addcdiv}


class EagerFunction(NamedTuple):
    """`call(*inputs, *targets, *scratch)` writes the targets, and returns the terms of the sums."""

    call: Callable[..., tuple[Tensor, ...]]
    # The inputs and then the targets. One that is both must be the same tensor.
    operands: list[Ref]
    sums: list[Ref]
    # The dtype of each temporary with a value for every element. New ones would cost page faults.
    scratch: list[torch.dtype]


@functools.cache
def function_of(stage: Stage) -> EagerFunction:
    graph = fx.Graph()
    results: Any = graph.graph_copy(stage.graph, {})
    inputs = list(graph.find_nodes(op="placeholder"))
    output = graph.output(results)
    _note_samples(graph, stage)
    _fuse(graph)
    _skip_python_operators(graph)

    new_values = dict(zip(stage.outputs, output.args[0], strict=True))  # type: ignore[arg-type]
    old_values = dict(zip(stage.inputs, inputs, strict=True))
    sums = [each for each in stage.outputs if each.ref.role in (Role.SUM, Role.SHARED)]
    terms = [new_values.pop(each) for each in sums]
    last_use = {source: node for node in graph.nodes for source in node.all_input_nodes}

    # Each new value is computed in its target if it can be, and is otherwise copied there.
    placed: dict[fx.Node, fx.Node] = {}
    copies = []
    for index, (operand, value) in enumerate(new_values.items()):
        target = _parameter_after(inputs[-1], f"target{index}")
        inputs.append(target)
        chain = _chain(value, old_values.get(operand), last_use, placed)
        placed.update(dict.fromkeys(chain, target))
        if not chain:
            copies.append((target, value))
    scratch = _place_results(graph, placed, last_use, inputs[-1]) if inputs else []

    with graph.inserting_before(output):
        # An old value must outlast the copy that replaces it.
        sources = [_clone_if_among(value, old_values.values()) for _, value in copies]
        replaced = [old_values.get(operand) for operand in new_values]
        terms = [_clone_if_among(term, replaced) for term in terms]
        for (target, _), source in zip(copies, sources, strict=True):
            graph.call_method("copy_", (target, source))
    output.args = (tuple(terms),)

    code = graph.python_code("self")
    namespace = dict(code.globals)
    exec(code.src, namespace)
    return EagerFunction(
        call=functools.partial(namespace["forward"], None),
        operands=[operand.ref for operand in (*stage.inputs, *new_values)],
        sums=[each.ref for each in sums],
        scratch=scratch,
    )


def _clone_if_among(node: fx.Node, others: Collection[fx.Node | None]) -> fx.Node:
    return node.graph.call_method("clone", (node,)) if node in others else node


def _note_samples(graph: fx.Graph, stage: Stage) -> None:
    """Find each value's shape and dtype, and copy any result that is just its operand again."""
    operands = iter(stage.inputs)
    for node in list(graph.nodes)[:-1]:
        if node.op == "placeholder":
            ref, dtype = next(operands)
            node.meta["sample"] = sample_of(ref.unit, dtype)
            continue
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda n: n.meta["sample"])  # type: ignore
        function = getattr(Tensor, node.target) if isinstance(node.target, str) else node.target
        sample = node.meta["sample"] = function(*args, **kwargs)
        if any(sample.data_ptr() == n.meta["sample"].data_ptr() for n in node.all_input_nodes):
            with graph.inserting_after(node):
                copy = graph.call_method("clone", (node,))
            node.replace_all_uses_with(copy, lambda user, copy=copy: user is not copy)  # type: ignore
            copy.meta["sample"] = sample.clone()


def _alike(node: Any, other: fx.Node) -> bool:
    if not isinstance(node, fx.Node):
        return False
    a = node.meta["sample"]
    b = other.meta["sample"]
    return bool(a.shape == b.shape and a.dtype == b.dtype and a.is_floating_point())


def _fuse(graph: fx.Graph) -> None:
    """`a ± b·c` and `a ± b/c` in one operation."""
    for node in [n for n in graph.nodes if n.target in (operator.add, operator.sub)]:
        orders = [node.args, node.args[::-1]] if node.target is operator.add else [node.args]
        for base, term in orders:
            if not (_alike(base, node) and _alike(term, node) and base is not term):
                continue
            factors = term.args
            if term.target not in _FUSED or len(term.users) > 1 or not _are_like(factors, node):
                continue
            sign = {} if node.target is operator.add else {"value": -1}
            node.target = _FUSED[term.target]
            node.args = (base, *factors)
            node.kwargs = sign
            graph.erase_node(term)
            break


def _skip_python_operators(graph: fx.Graph) -> None:
    """Tensors implement `1 - x` and `x ** y` in Python, which triples their cost."""
    for node in graph.nodes:
        if node.target is operator.sub and not isinstance(node.args[0], fx.Node):
            node.target = torch.rsub
            node.args = node.args[::-1]
        elif node.target is operator.pow:
            node.target = torch.pow


def _are_like(factors: Collection[Any], node: fx.Node) -> bool:
    dtype = node.meta["sample"].dtype
    return all(isinstance(f, fx.Node) and f.meta["sample"].dtype == dtype for f in factors)


def _takes_out(node: fx.Node) -> bool:
    # torch.add and its like want a tensor first.
    return node.target in _WITH_OUT and isinstance(node.args[0], fx.Node)


def _spent(node: fx.Node, last_use: dict[fx.Node, fx.Node]) -> list[fx.Node]:
    """The operands whose memory the result could take over."""
    return [n for n in node.all_input_nodes if last_use[n] is node and _alike(n, node)]


def _chain(
    value: fx.Node, old: fx.Node | None, last_use: dict[fx.Node, fx.Node], placed: Collection[Any]
) -> list[fx.Node]:
    """The operations that turn `old` into `value` in place, or none."""
    if old is None or value in placed or not _takes_out(value) or not _alike(value, old):
        return []
    for source in _spent(value, last_use):
        if source is old:
            return [value]
        if earlier := _chain(source, old, last_use, placed):
            return [*earlier, value]
    return []


def _place_results(
    graph: fx.Graph, placed: dict[fx.Node, fx.Node], last_use: dict[fx.Node, fx.Node], last: fx.Node
) -> list[torch.dtype]:
    """Write chains to their targets, and other results over a spent temporary or to scratch."""
    outs = dict(placed)
    scratch: list[torch.dtype] = []
    whole = sample_of("element").shape
    for node in list(graph.nodes):
        if node in placed or not _takes_out(node):
            continue
        free = (n for n in _spent(node, last_use) if n.op != "placeholder" and n not in placed)
        if spare := next(free, None):
            outs[node] = spare
        elif node.meta["sample"].shape == whole and len(scratch) < _MOST_SCRATCH:
            outs[node] = last = _parameter_after(last, f"scratch{len(scratch)}")
            scratch.append(node.meta["sample"].dtype)
    for node, out in outs.items():
        node.op = "call_function"
        node.target = _WITH_OUT[node.target]
        node.kwargs = {**node.kwargs, "out": out}
    return scratch


def _parameter_after(last: fx.Node, name: str) -> fx.Node:
    with last.graph.inserting_after(last):
        return last.graph.placeholder(name)
