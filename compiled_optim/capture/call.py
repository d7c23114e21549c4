"""The arguments of one call of a graphed function."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import batch, nests


class Call:
    """Tensors are copied into a graph. Plain values and other objects choose which graph."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._leaves, self._structure = nests.flatten((args, kwargs) if kwargs else args)
        self._args, self._kwargs = args, kwargs
        self.tensors: list[Tensor] = []
        # Models, optimizers, weights and the like, which count by identity.
        self.held: list[Any] = []
        self.form: list[Any] = [self._structure, torch.is_grad_enabled()]
        for leaf in self._leaves:
            if not leaf.requires_grad if type(leaf) is Tensor else _is_data(leaf):
                self.tensors.append(leaf)
                self.form.append((leaf.shape, leaf.dtype))
            elif batch.is_plain(leaf):
                self.form.append(repr(leaf))
            else:
                _check_holdable(leaf)
                self.held.append(leaf)
                self.form.append(id(leaf))

    def run(self, function: Callable[..., Any], tensors: list[Tensor]) -> Any:
        """Call `function` with these in the place of the call's own tensors."""
        given = iter(tensors)
        leaves = [next(given) if _is_data(leaf) else leaf for leaf in self._leaves]
        nest = nests.unflatten(leaves, self._structure)
        args, kwargs = nest if self._kwargs else (nest, {})
        return function(*args, **kwargs)

    def run_as_given(self, function: Callable[..., Any]) -> Any:
        return function(*self._args, **self._kwargs)

    def difference(self, form: list[Any]) -> str:
        """How it differs from a call of another form, and what to do about that."""
        pairs = zip(self._leaves, self.form[2:], form[2:], strict=False)
        leaf = next((leaf for leaf, new, old in pairs if new != old), None)
        if form[0] != self._structure or leaf is None or _is_data(leaf):
            return "the shapes or the nesting of its arguments keep changing. Pad them to a few"
        if batch.is_plain(leaf):
            return (
                f"an argument that is now {leaf!r} keeps changing. Pass it as a tensor, as in "
                "update(batch, torch.tensor(value))"
            )
        return (
            f"it keeps getting another {type(leaf).__name__}. Pass data as tensors that need no "
            "gradient, in tuples, lists, dicts or dataclasses, and graph each model separately"
        )


def _is_data(leaf: Any) -> bool:
    is_tensor = isinstance(leaf, Tensor) and type(leaf) is not torch.nn.Parameter
    return is_tensor and not leaf.requires_grad


def _check_holdable(leaf: Any) -> None:
    if isinstance(leaf, Tensor):
        if not leaf.is_leaf:
            raise TypeError(
                "a gradient cannot flow out of a graph: detach() the argument, or compute it "
                "inside the function"
            )
    elif hasattr(type(leaf), "__array_interface__"):
        raise TypeError("a graph cannot follow a NumPy array: pass torch.as_tensor(array)")
