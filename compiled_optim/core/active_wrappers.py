"""The wrappers whose steps are under way around an optimizer, and so are a part of its kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, Protocol

from compiled_optim.compiler.program import GradientTransform

_get_depth = attrgetter("_depth")


class _Wrapper(Protocol):
    # How many other wrappers lie between it and the optimizer.
    _depth: int

    def _transform(self) -> tuple[GradientTransform, dict[str, Any]]: ...


class ActiveWrappers(dict[object, _Wrapper]):
    """One entry for each call: threads overlap, and so does a backward pass in `step(closure)`."""

    @contextmanager
    def including(self, wrapper: _Wrapper) -> Iterator[None]:
        call = object()
        try:
            self[call] = wrapper
            yield
            del self[call]
        except BaseException:  # unlike `finally`, this also mends an interrupt before the `del`
            self.pop(call, None)
            raise

    def outermost(self, optimizer: object) -> object:
        """The one on which the user has called `step`, or else `optimizer`."""
        return max(list(self.values()), key=_get_depth) if self else optimizer

    def transforms(self) -> list[tuple[GradientTransform, dict[str, Any]]]:
        """Each wrapper's change to the gradient with its numbers, from the outside in."""
        wrappers = list(self.values())
        if len(wrappers) > 1:
            wrappers = sorted(set(wrappers), key=_get_depth, reverse=True)
        return [wrapper._transform() for wrapper in wrappers]
