"""Rules made of transforms of the update, after github.com/google-deepmind/optax."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from torch import Tensor

from .step import FullStep, Step

Transform = Callable[[Step, Tensor], Tensor]


@dataclass(frozen=True)
class Chain:
    links: tuple[tuple[str, Transform], ...]

    def __call__(self, x: Step, update: Tensor | None = None) -> Tensor:
        if update is None:
            return x.weight - self(x, x.grad)
        step = cast(FullStep, x)
        outer = step.prefix
        for name, transform in self.links:
            step.prefix = f"{outer}{name}/"
            update = transform(x, update)
            if update is None:
                raise TypeError(f"the transform {name} must return the update, not None")
        step.prefix = outer
        return update


def chain(*transforms: Transform, **named: Transform) -> Chain:
    """A rule that passes the gradient through each transform, and subtracts the last result.

    A transform is a function `(x, update) -> update` of a `Step` and a tensor. Its state is kept
    under its name, as `scale_by_adam/exp_avg`, and a repeated name is numbered. A chain is itself a
    transform. The idea is optax's.

    Args:
        *transforms: Transforms that go by their functions' names.
        **named: Transforms that follow those, and go by their keywords.

    Example:
        >>> import torch
        >>> import compiled_optim
        >>> def sign(x, update):
        ...     return update.sign()
        >>> def scale_by_lr(x, update):
        ...     return x.hyper("lr") * update
        >>> rule = compiled_optim.chain(sign, scale_by_lr)
        >>> weight = torch.zeros(2, requires_grad=True)
        >>> optimizer = compiled_optim.RuleOptimizer([weight], rule, dict(lr=0.5), compile=False)
        >>> weight.grad = torch.tensor([3.0, -2.0])
        >>> optimizer.step()
        >>> weight.tolist()
        [-0.5, 0.5]
    """
    pairs = [(_name_of(transform), transform) for transform in transforms]
    pairs += named.items()
    seen: Counter[str] = Counter()
    links = []
    for name, transform in pairs:
        if not callable(transform):
            raise TypeError(f"chain takes functions of a step and an update, not {transform!r}")
        seen[name] += 1
        links.append((name if seen[name] == 1 else f"{name}#{seen[name]}", transform))
    return Chain(tuple(links))


def _name_of(transform: object) -> str:
    inner = getattr(transform, "func", transform)  # of a `functools.partial`
    return getattr(inner, "__name__", type(inner).__name__)
