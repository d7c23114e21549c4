"""Finds what kind of terms a state adds up, which decides the codes that suit it."""

from collections.abc import Collection

from torch import fx

from .operands import GRAD

_PRODUCTS = ("mul", "__rmul__", "multiply")
# The operands that these pass on at their own scale, or None for all.
_LINEAR = {
    **dict.fromkeys(("add", "sub", "neg", "lerp", "maximum", "minimum", "where", "clamp"), None),
    **dict.fromkeys(("truediv", "div", "to", "float", "abs"), 1),
}


def terms_of(new: fx.Node, old: Collection[fx.Node]) -> set[str]:
    """Some of "square", "size" and "gradient". The search ends at the `old` values of states."""
    found: set[str] = set()
    seen = set(old)
    waiting = [new]
    while waiting:
        node = waiting.pop()
        if node in seen or not _is_elementwise(node):
            continue
        seen.add(node)
        name = _name(node)
        if node.op == "placeholder":
            if node.meta["ref"] == GRAD:
                found.add("gradient")
        elif name == "square" or (name == "pow" and node.args[1] == 2):
            found.add("square")
        elif name in _PRODUCTS or name == "addcmul":
            factors = _factors(node.args[-2:], old)
            if _has_repeats(factors):
                found.add("square")
            if len(factors) == 1:
                waiting.append(factors[0])
            if name == "addcmul":
                waiting.append(node.all_input_nodes[0])
        elif name in _LINEAR:
            if name == "abs":
                found.add("size")
            waiting += node.all_input_nodes[: _LINEAR[name]]
    return found


def _factors(operands: Collection[object], old: Collection[fx.Node]) -> list[fx.Node]:
    """The elementwise factors of a product, up to the first that is repeated."""
    factors: list[fx.Node] = []
    waiting = list(operands)
    # A value that is squared again and again has more factors than could be listed.
    while waiting and not _has_repeats(factors):
        node = waiting.pop()
        if not isinstance(node, fx.Node) or not _is_elementwise(node):
            continue
        if _name(node) in _PRODUCTS and node not in old:
            waiting += node.args
        else:
            factors.append(node)
    return factors


def _has_repeats(factors: list[fx.Node]) -> bool:
    return len(set(factors)) < len(factors)


def _is_elementwise(node: fx.Node) -> bool:
    return bool(node.meta["unit"] == "element" and node.meta["dtype"].is_floating_point)


def _name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))
