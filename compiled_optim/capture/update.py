"""`graphed`: any function as a CUDA graph, once its first calls have shown what it uses."""

import functools
import pickle
import warnings
import weakref
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from itertools import repeat
from operator import is_
from typing import Any, ParamSpec, TypeVar, overload

import torch
from torch import Tensor

from .._torch import cuda, parallel, private
from ..optimizers.base import BaseOptimizer
from ..optimizers.in_backward import hooked_optimizers
from ..optimizers.wrapper import Wrapper
from . import batch, nests
from .call import Call
from .frozen import Frozen, distinct, params_of
from .graph import Graph, get_grad
from .ranks import Peers
from .reads import Place, Reads, read
from .recorders import Recorder
from .search import Search
from .trial import Trial
from .variants import KEPT, Variant, Variants, check_count

P, R = ParamSpec("P"), TypeVar("R")
# A function that was found to change what it reads is looked at again after this many calls.
_PAUSE = 100
_is_inside: ContextVar[bool] = ContextVar("is_inside_graphed", default=False)


@overload
def graphed(
    function: Callable[P, R], *, warmup: int = 3, rehearse: bool = False, process_group: Any = None
) -> Callable[P, R]: ...


@overload
def graphed(
    *, warmup: int = 3, rehearse: bool = False, process_group: Any = None
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...


def graphed(
    function: Any = None, *, warmup: int = 3, rehearse: bool = False, process_group: Any = None
) -> Any:
    """Turn a whole update into a CUDA graph. Also a decorator, with or without keywords.

    Every call is one real step. The first ones run the function, and show which modules and
    optimizers it uses. Later ones replay a graph, which follows schedulers and edited
    hyper-parameters. When anything else changes that the function reads, such as a shape, a number
    in its closure or `eval()`, it warms up and captures again, and keeps the last four graphs. If
    that leaves no call to replay, a warning names the cause. What no graph can hold, such as
    `.item()`, raises a RuntimeError with its line, in the call that would have captured.

    After LeanRL and tensordict's CudaGraphModule, which capture whole updates in this way.

    Args:
        function: Ordinary code, which may run several models, and call `backward` and `step` on
            several optimizers. It takes and returns tensors and plain values, nested in tuples,
            lists, dicts and dataclasses. Tensor arguments are moved to the model's device. Results
            are detached copies. Python's own side effects, such as printing, are not replayed.
        warmup: Ordinary calls before each capture: at least 2, and 11 before DDP's first. In the
            last of them, code under torch.compile runs eagerly.
        rehearse: On a CPU, record the operations and replay them as a graph would, with the same
            errors. Without it a CPU simply calls the function. It changes nothing on CUDA.
        process_group: The ranks that must capture together, if the function runs collectives of
            its own. Those of DDP, FSDP, DTensors and SyncBatchNorm are found.
    """
    check_count("warmup", warmup)
    if function is None:
        return functools.partial(
            graphed, warmup=warmup, rehearse=rehearse, process_group=process_group
        )
    if not callable(function):
        raise TypeError(f"graphed takes a function, not {type(function).__name__}")
    update = _Update(function, warmup, rehearse, process_group)

    @functools.wraps(function, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if not (rehearse or torch.cuda.is_initialized()) or is_inside_graphed():
            return function(*args, **kwargs)
        return update.take(Call(args, kwargs))

    return call


def is_inside_graphed() -> bool:
    """Whether the work that runs now is, or will be, part of an outer graph."""
    return _is_inside.get() or cuda.is_any_capturing()


class _Case(Variant):
    """The function for one form of arguments, and one set of the values that it reads."""

    # What the last call before the capture has shown, and the weights whose `grad` it sets.
    trial: Trial
    trained: list[Tensor]

    def __init__(self, call: Call, search: Search) -> None:
        super().__init__(call.form)
        self.held, self.calls, self.has_changed_itself = call.held, 0, False
        self.adopt(search, search.places.values())
        # The weights that must come to a call without a gradient, and with one.
        self.cleared: list[Tensor] = []
        self.fed: list[Tensor] = []

    def adopt(self, search: Search, places: Iterable[Place]) -> None:
        self.search, self.reads = search, Reads([*places])

    def applies(self) -> bool:
        return (
            self.reads.hold()
            and all(map(is_, map(get_grad, self.cleared), repeat(None)))
            and not any(map(is_, map(get_grad, self.fed), repeat(None)))
            and (self.frozen is None or self.frozen.applies())
        )

    def difference(self, call: Call) -> str:
        """Why it does not suit a call, and what to do about that."""
        if call.form != self.form:
            return call.difference(self.form)
        if not (changed := self.reads.changed()):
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


class _Update:
    def __init__(self, function: Callable[..., Any], warmup: int, rehearse: bool, group: Any):
        self._function, self._warmup, self._group = function, max(warmup, 2), group
        self._name = getattr(function, "__name__", type(function).__name__)
        self._cases: Variants[_Case] = Variants(rehearse, group)
        # The modules, optimizers and weights that calls have used. A search may miss some.
        self._met: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._starts_since_replay, self._has_warned = 0, False

    def take(self, call: Call) -> Any:
        case = self._cases.choose(call.form)
        if case is not None and case.graph is not None:
            self._starts_since_replay = 0
            return case.graph.replay(call.tensors)
        case = case or self._start(call)
        device = _device_of([*_tensors_of(case.search), *call.tensors])
        token = _is_inside.set(True)
        try:
            if (recorder := self._cases.recorder(device)) is None:
                self._starts_since_replay = 0
                return self._run_without_graph(case, call, device)
            if case.frozen is None:
                return self._warm_up(case, call, recorder)
            return self._capture(case, call, recorder, case.frozen)
        except BaseException:
            # The other ranks, if they went on, start over with this one in the next call.
            self._cases.all.clear()
            raise
        finally:
            _is_inside.reset(token)

    def _start(self, call: Call) -> _Case:
        self._starts_since_replay += 1
        if self._starts_since_replay > KEPT:
            cases = self._cases.all
            stale = "its weights, buffers or optimizers keep being replaced"
            self._warn(cases[0].difference(call) if cases else stale)
        return self._cases.add(_Case(call, self._search(call)))

    def _search(self, call: Call) -> Search:
        return Search(self._function, call.held, self._met.values())

    def _run_without_graph(self, case: _Case, call: Call, device: torch.device) -> Any:
        """The optimizers that it steps may yet show a device that the search has missed."""
        trial = Trial(device)
        with trial.noting_optimizers():
            result = call.run(self._function, call.tensors)
        if not self._met.keys() >= {*map(id, trial.steps)}:
            self._met.update({id(each): each for each in trial.steps})
            self._cases.all.clear()
        return result

    def _warm_up(self, case: _Case, call: Call, recorder: Recorder) -> Any:
        device, params = recorder.device, _tensors_of(case.search)
        case.calls += 1
        is_last = case.calls >= max(self._warmup, self._cases.least_warmup())
        grads_before = {id(p): p.grad for p in params if p.is_leaf}
        draws, trial = _random_states(case.search), Trial(device)
        tensors = [batch.on(device, tensor) for tensor in call.tensors]
        torch.clear_autocast_cache()
        with recorder.warming_up(params):
            with trial.noting_all() if is_last else trial.noting_optimizers():
                result = call.run(self._function, tensors)
            result = _copied(result)
        for given, moved in zip(call.tensors, tensors, strict=True):
            if given.device != device and private.version_of(moved):
                given.copy_(moved)

        weights = [t for t in trial.used.values() if t.requires_grad and t.is_leaf]
        weights += params_of(trial.steps)
        known = {*grads_before, *map(id, tensors)}
        missed = {id(weight): weight for weight in weights if id(weight) not in known}
        self._met.update({id(each): each for each in trial.steps} | trial.modules | missed)
        changed, search = case.reads.changed(), self._search(call)
        # A tensor that is replaced before it is read, as by spectral_norm, is only a result.
        results = {_address(p) for p in changed if _is_result(p, trial)}
        names = [place.name for place in changed if _address(place) not in results]
        names += [
            name for name, state in _random_states(case.search).items() if state != draws[name]
        ]
        names += search.iterators
        case.adopt(search, (p for p in search.places.values() if _address(p) not in results))
        self._find_peers(case)
        if is_last and names and not trial.obstacle:
            if case.has_changed_itself:
                case.calls = -_PAUSE
                self._warn(
                    f"the function itself changes `{names[0]}`, which a graph would not repeat. Do "
                    "that outside the function, and pass what it needs as a tensor or return it"
                )
        elif is_last and not missed:
            self._conclude(case, trial, tensors, grads_before)
        case.has_changed_itself = bool(names)
        return result

    def _find_peers(self, case: _Case) -> None:
        if parallel.is_initialized():
            peers = Peers(case.search.modules, _tensors_of(case.search), self._group)
            if peers.groups != self._cases.peers.groups:
                # Until now each rank has kept variants of its own.
                self._cases.all[:], case.calls = [case], 1
            self._cases.peers = peers

    def _conclude(
        self, case: _Case, trial: Trial, arguments: list[Tensor], grads_before: dict[int, Any]
    ) -> None:
        """Note all that must be as in this call, for a later one to be captured or replayed."""
        has_used = set(trial.used)
        for passing in (*arguments, *grads_before.values()):
            trial.used.pop(id(passing), None), trial.written.pop(id(passing), None)
        tensors = [*(t for _, t in case.search.tensors), *trial.used.values()]
        tensors += params_of(trial.steps)
        frozen = Frozen(trial.device, case.search.modules, _steps_of(trial), tensors)

        # A number on the host is frozen into the kernels that take it.
        names = {id(tensor): name for name, tensor in case.search.tensors}
        on_host = [t for t in trial.used.values() if t.device != trial.device]
        places = [
            Place(_values_of, t, None, names.get(id(t), "a tensor on the CPU"), _values_of(t))
            for t in on_host
        ]
        case.adopt(case.search, [*case.reads.places, *places])

        case.trained = []
        for param in frozen.params:
            before = grads_before.get(id(param))
            is_fed = before is not None and id(private.local_shard(before)) in has_used
            if before is None or is_fed:
                (case.fed if is_fed else case.cleared).append(param)
            if is_fed or param.grad is not before:
                case.trained.append(param)
        case.frozen, case.trial = frozen, trial

    def _capture(self, case: _Case, call: Call, recorder: Recorder, frozen: Frozen) -> Any:
        trial = case.trial
        if obstacle := trial.obstacle or recorder.obstacle:
            raise RuntimeError(f"{self._name}() cannot be graphed: {obstacle}")
        self._cases.peers.prepare(recorder.device)
        run, written = functools.partial(call.run, self._function), [*trial.written.values()]
        graph = Graph(
            recorder, frozen, run, call.tensors, case.trained, case.fed, written, trial.generators
        )
        if case.reads.hold():
            case.graph = graph
        else:
            self._cases.all.clear()
        return graph.results()

    def _warn(self, cause: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{self._name}() would need a new capture at almost every call, so it runs "
                f"without a graph's speed: {cause}",
                RuntimeWarning,
                stacklevel=5,
            )


def _tensors_of(search: Search) -> list[Tensor]:
    own = [t for m in search.modules for t in (*m.parameters(False), *m.buffers(False))]
    return distinct([*params_of(search.optimizers), *own, *(t for _, t in search.tensors)])


def _device_of(tensors: list[Tensor]) -> torch.device:
    return next((t.device for t in tensors if not (t.is_cpu or t.is_meta)), torch.device("cpu"))


def _steps_of(trial: Trial) -> dict[BaseOptimizer, int]:
    """How often each engine has stepped, by the outermost optimizer that uses it."""
    steps = {each: count for each, count in trial.steps.items() if isinstance(each, BaseOptimizer)}
    for optimizer in hooked_optimizers():
        if any(id(param) in trial.used for param in params_of([optimizer])):
            steps.setdefault(optimizer, 1)
    joined = [each.optim for each in steps if isinstance(each, Wrapper) and each._core is not None]
    return {each: count for each, count in steps.items() if each not in joined}


def _copied(result: Any) -> Any:
    leaves, structure = nests.flatten(result)
    for leaf in leaves:
        if not (isinstance(leaf, Tensor) or batch.is_plain(leaf)):
            raise TypeError(
                f"a graph cannot return a {type(leaf).__name__}: return tensors, numbers and "
                "strings, in tuples, lists, dicts and dataclasses"
            )
    copies = [leaf.detach().clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    return nests.unflatten(copies, structure)


def _address(place: Place) -> tuple[int, Any]:
    return id(place.owner), place.key


def _is_result(place: Place, trial: Trial) -> bool:
    is_tensor = isinstance(place.value, Tensor)
    now = read(place.get, place.owner, place.key)
    return is_tensor and isinstance(now, Tensor) and id(place.value) not in trial.used


def _random_states(search: Search) -> dict[str, bytes]:
    return {name: pickle.dumps(generator) for name, generator in search.generators}


def _values_of(tensor: Tensor, _: None = None) -> tuple[Any, ...]:
    return tuple(tensor.flatten().tolist())
