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
    found, seen, waiting = set[str](), set(old), [new]
    while waiting:
        if (node := waiting.pop()) in seen or not _is_elementwise(node):
            continue
        seen.add(node)
        name = _name(node)
        if node.op == "placeholder":
            found |= {"gradient"} if node.meta["ref"] == GRAD else set()
        elif name == "square" or (name == "pow" and node.args[1] == 2):
            found.add("square")
        elif name in _PRODUCTS or name == "addcmul":
            factors = _factors(node.args[-2:], old)
            found |= {"square"} if len({*factors}) < len(factors) else set()
            waiting += factors if len(factors) == 1 else ()
            waiting += node.all_input_nodes[:1] if name == "addcmul" else ()
        elif name in _LINEAR:
            found |= {"size"} if name == "abs" else set()
            waiting += node.all_input_nodes[: _LINEAR[name]]
    return found


def _factors(operands: Collection[object], old: Collection[fx.Node]) -> list[fx.Node]:
    factors, waiting = list[fx.Node](), list(operands)
    # A value that is squared again and again has more factors than could be listed.
    while waiting and len({*factors}) == len(factors):
        if isinstance(node := waiting.pop(), fx.Node) and _is_elementwise(node):
            is_product = _name(node) in _PRODUCTS and node not in old
            waiting += node.args if is_product else ()
            factors += () if is_product else (node,)
    return factors


def _is_elementwise(node: fx.Node) -> bool:
    return bool(node.meta["unit"] == "element" and node.meta["dtype"].is_floating_point)


def _name(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))
