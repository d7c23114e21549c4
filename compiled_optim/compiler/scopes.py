"""Finds what each value of a rule varies with, by running the rule's graph on tiny tensors."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx

from .operands import ACTIVE, POSITION
from .recorder import shared_sum, unit_sum

_SHAPES: dict[str, tuple[int, ...]] = {
    "tensor": (1, 1, 1),
    "slice": (2, 1, 1),
    "row": (2, 3, 1),
    "column": (1, 3, 4),
    "element": (2, 3, 4),
}
_UNITS = {shape: unit for unit, shape in _SHAPES.items()}
_LEAF_DTYPES = {ACTIVE: torch.bool, POSITION: torch.int32}


def annotate(graph: fx.Graph) -> None:
    """Give each node its `unit` and `dtype`, and refuse operations that are not elementwise."""
    samples: dict[fx.Node, Tensor] = {}
    for node in graph.nodes:
        if node.op == "placeholder":
            ref = node.meta["ref"]
            sample = sample_of(ref.unit, _LEAF_DTYPES.get(ref, torch.float64))
        elif node.target is unit_sum:
            if node.all_input_nodes[0].meta["unit"] != "element":
                raise TypeError("x.sum, x.norm and x.mean take a value for every element")
            sample = sample_of(str(node.args[1]))
        elif node.target is shared_sum:
            sample = sample_of("tensor")
        else:
            sample = _run_elementwise(node, samples)
        samples[node] = sample
        node.meta.update(unit=_UNITS[tuple(sample.shape)], dtype=sample.dtype)


def scope(node: fx.Node) -> str:
    """The kind of kernel that computes a node. Rows and slices are computed where they are used."""
    unit: str = node.meta["unit"]
    return unit if unit in ("tensor", "column") else "element"


def sample_of(unit: str, dtype: torch.dtype = torch.float64) -> Tensor:
    shape = torch.Size(_SHAPES.get(unit, _SHAPES["tensor"]))
    # Unordered values, so that sorting them shows.
    steps = torch.arange(1, shape.numel() + 1, device="cpu") * 11 % 29
    return (0.3 + steps / 50).to(dtype).view(shape)


def _run_elementwise(node: fx.Node, samples: dict[fx.Node, Tensor]) -> Tensor:
    name = str(node.args[1]) if node.target is getattr else getattr(node.target, "__name__", None)
    name = name or str(node.target)
    if (name.endswith("_") and name not in ("and_", "or_")) or "out" in node.kwargs:
        raise TypeError(f"a rule cannot write in place with `{name}`: use x.store, and return")

    if name in ("dtype", "device", "shape"):
        raise TypeError(f"a rule cannot read `{name}`: use torch.where, torch.zeros_like or x.size")

    def run(operands: Mapping[fx.Node, Tensor]) -> Any:
        args, kwargs = (
            fx.map_arg(node.args, operands.__getitem__),
            fx.map_arg(node.kwargs, operands.__getitem__),
        )
        if isinstance(node.target, str):
            return getattr(args[0], node.target)(*args[1:], **kwargs)
        return node.target(*args, **kwargs)

    problem = TypeError(
        f"`{name}` is not an elementwise operation; a rule reduces with x.sum, x.norm or x.mean"
    )
    # An elementwise operation gives the same values however the elements are arranged.
    sources = node.all_input_nodes
    spread = torch.broadcast_tensors(*(samples[source] for source in sources))
    try:
        whole = run(samples)
        backwards = run({n: t.flatten().flip(0) for n, t in zip(sources, spread, strict=True)})
    except (RuntimeError, IndexError) as error:
        raise problem from error
    if not (
        isinstance(whole, Tensor)
        and whole.shape == spread[0].shape
        and backwards.shape == (whole.numel(),)
        and torch.allclose(whole.flatten().flip(0), backwards, equal_nan=True)
    ):
        raise problem
    return whole
