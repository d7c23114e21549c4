"""One graph, with the memory through which its arguments, results and gradients pass."""

from collections.abc import Callable, Sequence
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor

from .._torch import modes
from . import nests
from .batch import Copies
from .engines import Engines
from .recorders import Recorder

get_grad = attrgetter("grad")


class Graph:
    """Making one takes the first step, whose result is then in `results()`.

    Args:
        run: Takes a list of tensors like `arguments`, does the work, and returns nested tensors.
        params: Those whose `grad` the work sets.
        fed: Those among them whose `grad` from before it reads or adds to.
        written: Tensors that it changes in place, beside the weights that `engines` step.
        generators: Those that it draws from, beside the default one.
    """

    def __init__(
        self,
        recorder: Recorder,
        engines: Engines,
        run: Callable[[list[Tensor]], Any],
        arguments: list[Tensor],
        params: list[Tensor],
        fed: Sequence[Tensor] = (),
        written: Sequence[Tensor] = (),
        generators: Sequence[torch.Generator] = (),
    ) -> None:
        self._engines, self._params = engines, params
        self._written = [*written, *engines.params()]
        self._fed: list[tuple[Any, Any]] = [(param, param.grad) for param in fed]
        self._statics = Copies(recorder.device, arguments)
        aliases = self._statics.aliases()

        def work() -> tuple[list[Any], nests.Structure]:
            leaves, structure = nests.flatten(run(aliases))
            return [x.detach() if isinstance(x, Tensor) else x for x in leaves], structure

        # Casts that autocast has cached would be stale weights, in the graph or after it.
        torch.clear_autocast_cache()
        try:
            with engines.lending_to_graph():
                (self._results, self._structure), self._replay = recorder.record(work, generators)
        finally:
            torch.clear_autocast_cache()
        self._tensor_results = [at for at, x in enumerate(self._results) if isinstance(x, Tensor)]
        self._grads = [*map(get_grad, params)]
        self._statics.note_changes()
        self._finish(arguments)

    def replay(self, arguments: list[Tensor]) -> Any:
        """Take a step on these tensors, none of which requires a gradient."""
        if arguments:
            modes.copy_each(self._statics.tensors, arguments, True)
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
        copies = self._results.copy()
        for index in self._tensor_results:
            copies[index] = copies[index].clone()
        return nests.unflatten(copies, self._structure)

    def _finish(self, arguments: list[Tensor]) -> None:
        self._statics.write_back(arguments)
        # Autograd has not seen these writes.
        torch.autograd.graph.increment_version(self._written)
        self._engines.after_replay()
