"""Decides in which pass over the weights each of a rule's sums is taken.

A sum taken at level n can be used from level n + 1. The last level writes.
"""

from collections.abc import Collection

from torch import fx

from .recorder import shared_sum, unit_sum
from .scopes import scope


def ends_a_pass(node: fx.Node) -> bool:
    """Whether the node is a sum that only a later kernel can see whole."""
    return node.target is unit_sum and scope(node) != "element"


def schedule(graph: fx.Graph, results: Collection[fx.Node]) -> tuple[dict[fx.Node, int], int]:
    """Return the level of every sum that `results` need, and the last level."""
    needed = set(results)
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    nodes = [node for node in graph.nodes if node in needed]

    ready: dict[fx.Node, int] = {}
    levels: dict[fx.Node, int] = {}
    earliest_exchange = 0
    for node in nodes:
        level = max((ready[source] for source in node.all_input_nodes), default=0)
        if node.target is shared_sum:
            # Every cohort must meet the same exchanges in the same order, whatever its depth.
            peers = [n for n in nodes if n.target is shared_sum and n.args[2] == node.args[2]]
            if node is peers[0]:
                level = max(earliest_exchange, *(ready[n.all_input_nodes[0]] for n in peers))
                earliest_exchange = level + 1
            level = earliest_exchange - 1
        if node.target is shared_sum or ends_a_pass(node):
            levels[node] = level
        ready[node] = level + (node in levels)
    last = max(ready.values())

    # A sum waits for the latest pass that can take it, which usually reads its operands anyway.
    passes = {level for node, level in levels.items() if ends_a_pass(node)}
    deadline = dict.fromkeys(nodes, last)
    for node in reversed(nodes):
        if ends_a_pass(node):
            levels[node] = max(level for level in passes if level < deadline[node])
        for source in node.all_input_nodes:
            deadline[source] = min(deadline[source], levels.get(node, deadline[node]))
    return levels, last
