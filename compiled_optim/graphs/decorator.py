"""`graphed`: any function as a graph, once its first calls have shown what it uses."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, Generic, ParamSpec, TypeVar, overload

from .control.controller import Controller
from .options import Options
from .watching.places import attributes_of

P = ParamSpec("P")
R = TypeVar("R")


class Graphed(Generic[P, R]):
    """What `graphed` returns. As a method, it has graphs and counts of its own for each object."""

    def __init__(self, function: Callable[P, R], options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._options = options
        self._name = getattr(function, "__name__", type(function).__name__)
        self._controller = Controller(self._name, options)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._controller.take(self._function, args, kwargs)  # type: ignore[no-any-return]

    @property
    def replays(self) -> int:
        """How many calls have replayed a graph."""
        return self._controller.stats.replays

    def explain(self) -> str:
        """Count the replays, plain calls and captures, and give the causes of the last two."""
        return self._controller.stats.explain(self._name)

    def __get__(self, owner: Any, kind: type | None = None) -> Any:
        if owner is None or not hasattr(self._function, "__get__"):
            return self
        if (attributes := attributes_of(owner)) is None:
            return MethodType(self, owner)
        # The object holds its graphs, since they refer to it and must go when it does.
        own = attributes.get("_graphed")
        if type(own) is not _OwnGraphs or own.owner != id(owner):
            own = attributes["_graphed"] = _OwnGraphs(id(owner))
        if self not in own:
            own[self] = Graphed(self._function, self._options)
        return MethodType(own[self], owner)

    def __reduce__(self) -> Any:
        """Pickle it by its name, like a function. One without a name is made anew."""
        name = getattr(self, "__qualname__", "<")
        is_named = "<" not in name and not isinstance(self._function, MethodType)
        return name if is_named else (Graphed, (self._function, self._options))


class _OwnGraphs(dict[Any, Any]):
    """One object's copies of its graphed methods. `owner` is that object's id."""

    def __init__(self, owner: int) -> None:
        self.owner = owner

    def __reduce__(self) -> Any:
        """A copy of the object, or its pickle, has no graphs."""
        return dict, ()


@overload
def graphed(
    function: Callable[P, R],
    *,
    warmup: int = 3,
    compile: bool = False,
    rehearse: bool = False,
    strict: bool = False,
    process_group: Any = None,
) -> Graphed[P, R]: ...


@overload
def graphed(
    *,
    warmup: int = 3,
    compile: bool = False,
    rehearse: bool = False,
    strict: bool = False,
    process_group: Any = None,
) -> Callable[[Callable[P, R]], Graphed[P, R]]: ...


def graphed(
    function: Any = None,
    *,
    warmup: int = 3,
    compile: bool = False,
    rehearse: bool = False,
    strict: bool = False,
    process_group: Any = None,
) -> Any:
    """Turn a whole update into a graph. Also a decorator, with or without keywords.

    Every call has the effects of the plain call, apart from printing and the like. The first calls
    run the function and watch what it reads and writes. Later ones replay a graph, which follows
    schedulers and edited hyper-parameters. When anything else changes that the function has read,
    it warms up and captures again, and keeps the last four graphs. Where no graph can have the
    call's effects, the function runs without one, and a warning names the cause. What no graph can
    hold, such as `.item()`, raises a RuntimeError that lists each such line.

    Now and then a call runs for real and is compared with the recording. If it differs, because of
    something that cannot be watched such as a file, that raises a RuntimeError.

    The result has `replays`, the number of calls that have replayed a graph, and `explain()`, which
    says why the others have not.

    After LeanRL and tensordict's CudaGraphModule, which capture whole updates in this way.

    Args:
        function: Ordinary code, which may run several models, and call `backward` and `step` on
            several optimizers. It takes and returns tensors and plain values, nested in tuples,
            lists, dicts and dataclasses. Tensor arguments are moved to the model's device. Results
            are detached copies.
        warmup: Ordinary calls before each capture: at least 2, and 11 before DDP's first. In those
            that are watched, code under torch.compile runs eagerly.
        compile: Have Inductor fuse all that the function does between the optimizers' own kernels.
            This speeds a CPU up too. Results are those of the plain call up to rounding.
        rehearse: On a CPU, record the operations and replay them as a graph would, with the same
            errors. Without this or `compile`, a CPU simply calls the function.
        strict: Raise a RuntimeError instead of going on without a graph.
        process_group: The ranks that must capture together, if the function runs collectives of
            its own. Those of DDP, FSDP, DTensors and SyncBatchNorm are found.

    Example:
        >>> import torch
        >>> import compiled_optim
        >>> model = torch.nn.Linear(4, 1)
        >>> optimizer = compiled_optim.AdamW(model.parameters(), compile=False)
        >>> @compiled_optim.graphed(rehearse=True)
        ... def update(inputs, targets):
        ...     optimizer.zero_grad()
        ...     loss = torch.nn.functional.mse_loss(model(inputs), targets)
        ...     loss.backward()
        ...     optimizer.step()
        ...     return loss
        >>> for _ in range(10):
        ...     loss = update(torch.randn(8, 4), torch.randn(8, 1))
        >>> update.replays > 0
        True
    """
    options = Options(warmup, rehearse, compile, strict, process_group)
    options.check()
    if function is None:
        return functools.partial(graphed, **options._asdict())
    if not callable(function):
        raise TypeError(f"graphed takes a function, not {type(function).__name__}")
    return Graphed(function, options)
