"""Finds what each value of a rule varies with, by running its operation on tiny tensors."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx

from . import blocks
from .markers import matrix_call, matrix_result, reduction, shared_sum
from .mistakes import at

# There are two tensors, so that an operation that would mix them shows.
_SHAPES: dict[str, tuple[int, ...]] = {
    "tensor": (2, 1, 1, 1),
    "slice": (2, 2, 1, 1),
    "row": (2, 2, 3, 1),
    "column": (2, 1, 3, 4),
    "matrix_column": (2, 2, 1, 4),
    "element": (2, 2, 3, 4),
}
_UNITS = {shape: unit for unit, shape in _SHAPES.items()}
# The samples' rows are one block long.
_SHAPES["block"] = _SHAPES["row"]


def annotate(node: fx.Node) -> None:
    """Give a node its `unit` and `dtype`, and refuse an operation that is not elementwise.

    It is `wide` if all tensors of a group share its value.
    """
    if node.op == "placeholder":
        unit = node.meta["ref"].unit
        sample = sample_of(unit, node.meta["dtype"])
        is_wide = unit in ("group", "all")
    elif node.target in (reduction, shared_sum, matrix_call, matrix_result):
        unit = str(node.args[1]) if node.target in (reduction, shared_sum) else "element"
        sample = sample_of(unit)
        is_wide = node.target is shared_sum
    elif node.target in (blocks.largest, blocks.spread):
        sample = node.target(*(n.meta["sample"] for n in node.all_input_nodes))
        is_wide = False
    else:
        sample = _run_elementwise(node)
        is_wide = all(source.meta["wide"] for source in node.all_input_nodes)
    unit = _UNITS[tuple(sample.shape)]
    node.meta.update(sample=sample, unit=unit, dtype=sample.dtype, wide=is_wide)


def scope(node: fx.Node) -> str:
    """The kind of kernel that computes a node. Rows and slices are computed where they are used."""
    unit: str = node.meta["unit"]
    return unit if unit in ("tensor", "column") else "element"


def lies_within(unit: str, other: str) -> bool:
    """Whether each `other` is made of whole `unit`s."""
    return all(a >= b for a, b in zip(_SHAPES[unit], _SHAPES[other], strict=True))


def sample_of(unit: str, dtype: torch.dtype = torch.float64) -> Tensor:
    shape = torch.Size(_SHAPES.get(unit, _SHAPES["tensor"]))
    # Unordered values, so that sorting them shows.
    steps = torch.arange(2, shape.numel() + 2, device="cpu") * 11 % 29
    return (0.3 + steps / 50 if dtype.is_floating_point else steps + 1).to(dtype).view(shape)


def _run_elementwise(node: fx.Node) -> Tensor:
    name = str(node.args[1]) if node.target is getattr else getattr(node.target, "__name__", None)
    name = name or str(node.target)
    if (name.endswith("_") and name not in ("and_", "or_")) or "out" in node.kwargs:
        raise TypeError(at(f"a rule cannot write in place with `{name}`: use x.store, and return"))

    def run(operands: Mapping[fx.Node, Tensor]) -> Any:
        args = fx.map_arg(node.args, operands.__getitem__)
        kwargs = fx.map_arg(node.kwargs, operands.__getitem__)
        if isinstance(node.target, str):
            return getattr(args[0], node.target)(*args[1:], **kwargs)
        return node.target(*args, **kwargs)

    def problem() -> TypeError:
        advice = "a rule reduces with x.sum, x.norm, x.mean or x.max, or uses x.map_matrices"
        return TypeError(at(f"`{name}` is not an elementwise operation; {advice}"))

    # An elementwise operation gives the same values however the elements are arranged.
    samples = {source: source.meta["sample"] for source in node.all_input_nodes}
    spread = torch.broadcast_tensors(*samples.values())
    try:
        whole = run(samples)
        backwards = run({n: t.flatten().flip(0) for n, t in zip(samples, spread, strict=True)})
    except (RuntimeError, IndexError, TypeError, AttributeError) as error:
        raise problem() from error
    if not (
        isinstance(whole, Tensor)
        and whole.shape == spread[0].shape
        and backwards.shape == (whole.numel(),)
        and torch.allclose(whole.flatten().flip(0), backwards, equal_nan=True)
    ):
        raise problem()
    return whole
