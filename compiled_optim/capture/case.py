"""A graphed function for one form of arguments, and one set of the values that it reads."""

import pickle
from collections.abc import Callable, Container
from itertools import repeat
from operator import is_, ne
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch import private
from ..optimizers.base import BaseOptimizer
from ..optimizers.in_backward import hooked_optimizers
from ..optimizers.wrapper import Wrapper
from .call import Call
from .frozen import Frozen, distinct, params_of
from .graph import Graph, get_grad
from .reads import Place, Reads, changed_among, is_modules_own, read
from .recorders import Recorder
from .search import Search
from .trial import Trial
from .variants import Variant


class Before(NamedTuple):
    """Gradients by their weight's id, and the states of Python's and NumPy's generators."""

    grads: dict[int, Tensor | None]
    random_states: dict[str, bytes]
    addresses: list[int]


class Case(Variant):
    search: Search
    reads: Reads
    # All that the search has found, with the weights and buffers of its modules and optimizers.
    tensors: list[Tensor]
    # What the last call before the capture has shown.
    trial: Trial

    def __init__(self, call: Call, search: Search) -> None:
        super().__init__(call.form)
        # The form has the ids of these.
        self._held = call.held
        self.calls, self.has_changed_itself = 0, False
        self._adopt(search, set())
        # The weights that must come to a call without a gradient, and with one.
        self._cleared: list[Tensor] = []
        self._fed: list[Tensor] = []
        # Those whose `grad` a call sets.
        self._trained: list[Tensor] = []
        # Where a call leaves tensors, as in `self.loss = loss`, and the graph's own of those.
        self._stores: list[Place] = []
        self._stored: list[tuple[Place, Tensor]] = []

    def applies(self) -> bool:
        return (
            self.reads.hold()
            and (not self._cleared or all(map(is_, map(get_grad, self._cleared), repeat(None))))
            and not (self._fed and any(map(is_, map(get_grad, self._fed), repeat(None))))
            and (self.frozen is None or self.frozen.applies())
        )

    def difference(self, call: Call) -> str:
        """Why it does not suit a call, and what to do about that."""
        if call.form != self.form:
            return call.difference(self.form)
        if not (changed := changed_among(self.reads.places)):
            return "which weights have a `grad` or require one, or autocast, keeps changing"
        if ".param_groups" in changed[0].name:
            return (
                f"`{changed[0].name}` keeps changing. Use compiled_optim.convert(optimizer), "
                "whose numbers a graph follows, or make it a tensor on the device"
            )
        return (
            f"`{changed[0].name}` keeps changing. Pass it to the function as a tensor, as in "
            "update(batch, torch.tensor(value)), or keep one tensor on the device and change it "
            "in place with fill_() or copy_()"
        )

    def before_call(self) -> Before:
        grads = {id(tensor): tensor.grad for tensor in self.tensors if tensor.is_leaf}
        return Before(grads, self._random_states(), _addresses(self.tensors))

    def follow(self, search: Search, before: Before, trial: Trial) -> list[str]:
        """Adopt the values that a call has left. Return the names of those that it has changed."""
        changed = changed_among(self.search.places.values())
        results = {_address(place): place for place in changed if _is_result(place, trial)}
        self._stores = [place for place in results.values() if not is_modules_own(place)]
        names = [place.name for place in changed if _address(place) not in results]
        names += dict(self._random_states().items() - before.random_states.items())
        if any(map(ne, _addresses(self.tensors), before.addresses)):
            names.append("tensor.data")
        self._adopt(search, results)
        return names + search.iterators

    def freeze(self, trial: Trial, before: Before) -> None:
        """Note all that must be as in this call, for a later one to be captured or replayed."""
        grads = {key: private.local_shard(g) for key, g in before.grads.items() if g is not None}
        fed = {key for key, grad in grads.items() if id(grad) in trial.used}
        trial.forget(grads.values())
        tensors = [*self.tensors, *trial.used.values()]
        frozen = Frozen(trial.device, self.search.modules, _steps_of(trial), tensors)
        frozen.leave_out_training()  # which `reads` has
        stepped = {*map(id, params_of(trial.steps))}
        for param in frozen.params:
            grad = before.grads.get(id(param))
            if id(param) in fed:
                self._fed.append(param)
            elif grad is None and (param.requires_grad or id(param) in stepped):
                self._cleared.append(param)
            if id(param) in fed or param.grad is not grad:
                self._trained.append(param)

        # A number on the host is frozen into the kernels that take it.
        names = {id(tensor): name for name, tensor in self.search.tensors}
        on_host = [
            Place(_values_of, t, None, names.get(id(t), "a tensor on the CPU"), _values_of(t))
            for t in trial.used.values()
            if t.is_cpu and t.device != trial.device
        ]
        self.reads = Reads([*self.reads.places, *on_host])
        self.frozen, self.trial = frozen, trial

    def capture(
        self, recorder: Recorder, run: Callable[[list[Tensor]], Any], arguments: list[Tensor]
    ) -> Graph:
        assert self.frozen is not None
        engines = self.frozen.engines
        written, generators = [*self.trial.written.values()], self.trial.generators
        self.graph = Graph(
            recorder, engines, run, arguments, self._trained, self._fed, written, generators
        )
        self._stored = [(p, p.get(p.owner, p.key).detach()) for p in self._stores]
        self.store()
        return self.graph

    def store(self) -> None:
        """Repeat the function's assignments, with copies that the next replay leaves alone."""
        for place, tensor in self._stored:
            place.put(tensor.clone())

    def _adopt(self, search: Search, left_out: Container[tuple[int, Any]]) -> None:
        places = [place for place in search.places.values() if _address(place) not in left_out]
        own = [t for m in search.modules for t in (*m.parameters(False), *m.buffers(False))]
        others = [tensor for _, tensor in search.tensors]
        self.search, self.reads = search, Reads(places)
        self.tensors = distinct([*params_of(search.optimizers), *own, *others])

    def _random_states(self) -> dict[str, bytes]:
        return {name: pickle.dumps(generator) for name, generator in self.search.generators}


def _steps_of(trial: Trial) -> dict[BaseOptimizer, int]:
    """How often each engine has stepped, by the outermost optimizer that uses it."""
    steps = {each: count for each, count in trial.steps.items() if isinstance(each, BaseOptimizer)}
    for optimizer in hooked_optimizers():
        if any(id(param) in trial.used for param in params_of([optimizer])):
            steps.setdefault(optimizer, 1)
    joined = [each.optim for each in steps if isinstance(each, Wrapper) and each._core is not None]
    return {each: count for each, count in steps.items() if each not in joined}


def _addresses(tensors: list[Tensor]) -> list[int]:
    return [t.data_ptr() for t in map(private.local_shard, tensors) if t.layout == torch.strided]


def _address(place: Place) -> tuple[int, Any]:
    return id(place.owner), place.key


def _is_result(place: Place, trial: Trial) -> bool:
    """Whether it is a tensor that the call has replaced without reading, as spectral_norm does."""
    now = read(place.get, place.owner, place.key)
    are_tensors = isinstance(place.value, Tensor) and isinstance(now, Tensor)
    return are_tensors and id(place.value) not in trial.used


def _values_of(tensor: Tensor, _: None = None) -> tuple[Any, ...]:
    return tuple(tensor.flatten().tolist())
