"""Decides in which pass over the weights each of a rule's sums is taken.

A sum taken at level n can be used from level n + 1. The last level writes the weights.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch import fx

from .recorder import shared_sum, unit_sum


class Schedule(NamedTuple):
    # The level at which each sum is taken, and the first at which each value is known.
    taken: dict[fx.Node, int]
    ready: dict[fx.Node, int]
    last: int


def schedule(graph: fx.Graph, results: Collection[fx.Node]) -> Schedule:
    needed = set(results)
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    nodes = [node for node in graph.nodes if node in needed]

    taken: dict[fx.Node, int] = {}
    last = max(_propagate(nodes, taken).values())

    # A sum waits for the latest pass of its kind that can take it, as that often reads its
    # operands anyway.
    passes = {(node.args[1], level) for node, level in taken.items() if node.target is unit_sum}
    deadline = dict.fromkeys(nodes, last)
    for node in reversed(nodes):
        if node.target is unit_sum:
            taken[node] = max(
                n for unit, n in passes if unit == node.args[1] and n < deadline[node]
            )
        for source in node.all_input_nodes:
            deadline[source] = min(deadline[source], taken.get(node, deadline[node]))
    return Schedule(taken, _propagate(nodes, taken), last)


def _propagate(nodes: Sequence[fx.Node], taken: dict[fx.Node, int]) -> dict[fx.Node, int]:
    """Return when each value is ready, giving sums that have no level yet the earliest one."""
    ready: dict[fx.Node, int] = {}
    next_exchange = 0
    for node in nodes:
        level = max((ready[source] for source in node.all_input_nodes), default=0)
        if node.target is unit_sum:
            taken.setdefault(node, level)
        elif node.target is shared_sum and node not in taken:
            # Every cohort must meet the same exchanges in the same order, whatever its depth.
            peers = [n for n in nodes if n.target is shared_sum and n.args[2] == node.args[2]]
            level = max(next_exchange, *(ready[peer.all_input_nodes[0]] for peer in peers))
            taken.update(dict.fromkeys(peers, level))
            next_exchange = level + 1
        ready[node] = taken[node] + 1 if node in taken else level
    return ready
