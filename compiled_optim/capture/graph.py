"""One graph, with the memory through which its arguments, results and gradients pass."""

from collections.abc import Callable, Sequence
from itertools import compress
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor

from .._torch import modes, private
from . import batch, nests
from .frozen import Frozen
from .recorders import Recorder

get_grad = attrgetter("grad")


class Graph:
    """Making one takes the first step, whose result is then in `results()`.

    Args:
        run: Takes a list of tensors like `arguments`, does the work, and returns nested tensors.
        params: Those whose `grad` the work sets.
        fed: Those among them whose `grad` from before it reads or adds to.
        written: Tensors that it changes in place, beside the weights that `frozen` steps.
        generators: Those that it draws from, beside the default one.
    """

    def __init__(
        self,
        recorder: Recorder,
        frozen: Frozen,
        run: Callable[[list[Tensor]], Any],
        arguments: list[Tensor],
        params: list[Tensor],
        fed: Sequence[Tensor] = (),
        written: Sequence[Tensor] = (),
        generators: Sequence[torch.Generator] = (),
    ) -> None:
        self._frozen, self._params, self._written = frozen, params, written
        self._fed: list[tuple[Any, Any]] = [(param, param.grad) for param in fed]
        with torch.inference_mode(False):
            self._statics = [batch.on(recorder.device, each, copy=True) for each in arguments]
        versions = [*map(private.version_of, self._statics)]
        aliases = [static.detach() for static in self._statics]

        def work() -> tuple[list[Any], nests.Structure]:
            leaves, structure = nests.flatten(run(aliases))
            return [x.detach() if isinstance(x, Tensor) else x for x in leaves], structure

        # Casts that autocast has cached would be stale weights, in the graph or after it.
        torch.clear_autocast_cache()
        try:
            with frozen.lending_to_graph() as self._memory:
                (self._results, self._structure), self._replay = recorder.record(work, generators)
        finally:
            torch.clear_autocast_cache()
        self._grads = [*map(get_grad, params)]
        is_changed = map(int.__ne__, map(private.version_of, self._statics), versions)
        self._changed_arguments = [*compress(range(len(versions)), is_changed)]
        self._finish(arguments)

    def replay(self, arguments: list[Tensor]) -> Any:
        """Take a step on these tensors, none of which requires a gradient."""
        if arguments:
            modes.copy_each(self._statics, arguments, True)
        for param, static in self._fed:
            if param.grad is not static:
                static.copy_(param.grad)
        self._replay()
        if not all(map(is_, map(get_grad, self._params), self._grads)):
            for param, grad in zip(self._params, self._grads, strict=True):
                param.grad = grad
        self._finish(arguments)
        return self.results()

    def results(self) -> Any:
        """Copies, which the next replay leaves alone."""
        copies = [x.clone() if isinstance(x, Tensor) else x for x in self._results]
        return nests.unflatten(copies, self._structure)

    def _finish(self, arguments: list[Tensor]) -> None:
        for index in self._changed_arguments:
            arguments[index].copy_(self._statics[index])
        if self._written:
            torch.autograd.graph.increment_version(self._written)
        self._frozen.after_replay()
