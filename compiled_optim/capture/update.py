"""`graphed`: any function as a CUDA graph, once its first calls have shown what it uses."""

import functools
import warnings
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar, overload

import torch
from torch import Tensor

from .._torch import cuda, parallel
from . import batch, nests
from .call import Call
from .case import Case
from .ranks import Peers
from .recorders import Recorder
from .search import Search
from .trial import Trial
from .variants import KEPT, Variants, check_count

P = ParamSpec("P")
R = TypeVar("R")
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


class _Update:
    def __init__(self, function: Callable[..., Any], warmup: int, rehearse: bool, group: Any):
        self._function, self._warmup, self._group = function, max(warmup, 2), group
        self._name = getattr(function, "__name__", type(function).__name__)
        self._cases: Variants[Case] = Variants(rehearse, group)
        # The modules, optimizers and weights that calls have used. A search may miss some.
        self._met: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._starts_since_replay, self._has_warned = 0, False

    def take(self, call: Call) -> Any:
        case = self._cases.choose(call.form)
        can_replay = case is None or case.frozen is None or case.frozen.engines.can_replay()
        if case is not None and case.graph is not None and can_replay:
            self._starts_since_replay = 0
            result = case.graph.replay(call.tensors)
            case.store()
            return result
        case = case or self._start(call)
        on_devices = (t for t in (*case.tensors, *call.tensors) if not (t.is_cpu or t.is_meta))
        recorder = self._cases.recorder(next((t.device for t in on_devices), torch.device("cpu")))
        if recorder is None:
            return self._run_without_graph(call)
        token = _is_inside.set(True)
        try:
            if case.frozen is None:
                return self._warm_up(case, call, recorder)
            return (self._capture if can_replay else self._run)(case, call, recorder)
        except BaseException:
            # The other ranks, if they went on, start over with this one in the next call.
            self._cases.all.clear()
            raise
        finally:
            _is_inside.reset(token)

    def _start(self, call: Call) -> Case:
        self._starts_since_replay += 1
        if self._starts_since_replay > KEPT:
            cases = self._cases.all
            stale = "its weights, buffers or optimizers keep being replaced"
            self._warn(cases[0].difference(call) if cases else stale)
        return self._cases.add(Case(call, self._search(call)))

    def _search(self, call: Call) -> Search:
        return Search(self._function, call.held, self._met.values())

    def _run_without_graph(self, call: Call) -> Any:
        """The optimizers that it steps may yet show a device that the search has missed."""
        self._starts_since_replay, trial = 0, Trial(torch.device("cpu"))
        with nullcontext() if self._met else trial.noting_optimizers():
            result = call.run_as_given(self._function)
        if trial.steps:
            self._met.update({id(each): each for each in trial.steps})
            self._cases.all.clear()
        return result

    def _run(self, case: Case, call: Call, recorder: Recorder, trial: Trial | None = None) -> Any:
        """An ordinary step, on the stream and on the kind of arguments that a graph has."""
        copies = batch.Copies(recorder.device, call.tensors)
        arguments = copies.aliases()
        torch.clear_autocast_cache()
        with recorder.warming_up(case.tensors):
            with trial.noting_all() if trial else nullcontext():
                result = call.run(self._function, arguments)
            result = _copied(result)
        if trial:
            trial.forget(arguments)
        copies.note_changes()
        copies.write_back(call.tensors)
        return result

    def _warm_up(self, case: Case, call: Call, recorder: Recorder) -> Any:
        case.calls += 1
        is_last = case.calls >= max(self._warmup, self._cases.least_warmup())
        trial, before = Trial(recorder.device), case.before_call()
        result = self._run(case, call, recorder, trial if is_last else None)

        missed = {
            id(weight): weight for weight in trial.weights() if id(weight) not in before.grads
        }
        self._met.update({id(each): each for each in trial.steps} | trial.modules | missed)
        changed = case.follow(self._search(call), before, trial)
        self._find_peers(case)
        if is_last and changed and not trial.obstacle:
            # A single change may be something that is set up late.
            if case.has_changed_itself:
                case.calls = -_PAUSE
                self._warn(
                    f"the function itself changes `{changed[0]}`, which a graph would not repeat. "
                    "Do that outside the function, and pass what it needs as a tensor or return it"
                )
        elif is_last and not missed and case.calls >= self._cases.least_warmup():
            case.freeze(trial, before)
        case.has_changed_itself = bool(changed)
        return result

    def _find_peers(self, case: Case) -> None:
        if parallel.is_initialized():
            peers = Peers(case.search.modules, case.tensors, self._group)
            if peers.groups != self._cases.peers.groups:
                # Until now each rank has kept cases of its own.
                self._cases.all[:], case.calls = [case], 1
            self._cases.peers = peers

    def _capture(self, case: Case, call: Call, recorder: Recorder) -> Any:
        if obstacle := case.trial.obstacle or recorder.obstacle:
            raise RuntimeError(f"{self._name}() cannot be graphed: {obstacle}")
        self._cases.peers.prepare(recorder.device)
        graph = case.capture(recorder, functools.partial(call.run, self._function), call.tensors)
        if not case.reads.hold():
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
