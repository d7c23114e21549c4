"""Decides in which pass over the weights each of a rule's sums is taken.

A sum taken at level n can be used from level n + 1. The last level writes the weights, and takes
the sums that only a tensor's own state needs. Maxima and matrix functions count as sums.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import fx

from .markers import matrix_call, reduction, shared_sum
from .operands import Ref

# The sums that a pass can take while it writes.
_WHILE_WRITING = ("element", "tensor", "sum")


class Schedule(NamedTuple):
    # The level at which each sum is taken, and the first at which each value is known.
    taken: dict[fx.Node, int]
    ready: dict[fx.Node, int]
    last: int


def pass_of(node: fx.Node) -> tuple[str, ...]:
    """Reductions can share a pass if they are of one kind, from one unit to one unit."""
    return node.all_input_nodes[0].meta["unit"], *map(str, node.args[1:])


def schedule(graph: fx.Graph, writes: Mapping[Ref, fx.Node]) -> Schedule:
    # Other tensors may need a sum over tensors, even if this one does not.
    needed = set(writes.values())
    needed.update(node for node in graph.nodes if node.target is shared_sum)
    needed.update(node for node in graph.nodes if node.meta.get("writes"))
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    nodes = [node for node in graph.nodes if node in needed]

    # Batches of matrices take turns with one scratch buffer, so none may wait once it has begun.
    last_exchange = _last_exchange(_propagate(nodes, {}, 0)[0])
    taken, ready = _propagate(nodes, {}, last_exchange)
    if any(n.target is matrix_call and at < _last_exchange(taken) for n, at in taken.items()):
        raise TypeError("x.sum_over_tensors cannot take what a matrix function has returned")
    awaited = [node for ref, node in writes.items() if ref.unit != "tensor"]
    last = max(ready[node] for node in awaited)
    # A kernel that finds the scales of blocks has a reduction already.
    has_room = all(ref.unit != "block" for ref in writes)
    for node, level in taken.items():
        can_join = has_room and node.target is reduction and pass_of(node) == _WHILE_WRITING
        last = max(last, level if can_join else level + 1)

    # A sum waits for the latest pass of its kind that can take it, as that often reads its
    # operands anyway.
    passes = {(pass_of(node), level) for node, level in taken.items() if node.target is reduction}
    deadline = dict.fromkeys(nodes, max(ready.values())) | dict.fromkeys(awaited, last)
    for node in reversed(nodes):
        if node.target is reduction:
            kind = pass_of(node)
            taken[node] = max(n for other, n in passes if other == kind and n < deadline[node])
        for source in node.all_input_nodes:
            deadline[source] = min(deadline[source], taken.get(node, deadline[node]))
    taken, ready = _propagate(nodes, taken, last_exchange)
    return Schedule(taken, ready, last)


def _last_exchange(taken: dict[fx.Node, int]) -> int:
    return max((level for node, level in taken.items() if node.target is shared_sum), default=0)


def _propagate(
    nodes: Sequence[fx.Node], taken: dict[fx.Node, int], matrices_from: int
) -> tuple[dict[fx.Node, int], dict[fx.Node, int]]:
    """Give sums that have no level yet the earliest one, and find when each value is ready."""
    ready: dict[fx.Node, int] = {}
    exchange = 0
    for node in nodes:
        level = max((ready[source] for source in node.all_input_nodes), default=0)
        if node.target is reduction:
            taken.setdefault(node, level)
        elif node.target is matrix_call:
            taken.setdefault(node, max(level, matrices_from))
        elif node.target is shared_sum:
            # Every cohort must meet the same exchanges in the same order, whatever its depth.
            exchange = taken.setdefault(node, max(level, exchange))
        ready[node] = taken[node] + 1 if node in taken else level
    return taken, ready
