"""Takes each call of a graphed function: it replays a graph, or works towards one."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import torch

from compiled_optim._torch import cuda
from compiled_optim.graphs import frames
from compiled_optim.graphs.capture.audit import audit
from compiled_optim.graphs.capture.graph import Graph
from compiled_optim.graphs.observing.observation import Observation
from compiled_optim.graphs.options import Options
from compiled_optim.graphs.values.inputs import Call
from compiled_optim.graphs.values.templates import Parts

from .backoff import Backoff
from .real_calls import RealCalls, UserFunction
from .stats import CallStats
from .variant import Action, Variant
from .variants import Choice, Variants

_WARMING_UP = "warming up"
_NO_GRAPHS = "its device has no graphs; a CPU needs compile=True or rehearse=True"
_PERIODIC = "an optimizer's periodic work was due"
_UNWATCHED = "something that cannot be watched, such as a file or a clock, has changed"
# In these, nothing more is needed to reach a graph.
_SETTLED = (Action.PLAIN, Action.AUDIT, Action.REPLAY)
# So many calls may each set something up, such as DDP's buckets.
_SETTLING_CALLS = 4
_is_inside: ContextVar[bool] = ContextVar("is_inside_graphed", default=False)


class Controller:
    """`take` gets every call. It asks the variants what to do, and does that."""

    def __init__(self, name: str, options: Options) -> None:
        self._name = name
        self._is_strict = options.strict
        self._always_records = options.rehearse or options.compile or options.strict
        self.stats = CallStats()
        self.variants = Variants(options)
        self._calls = RealCalls(name, options)
        self._backoff = Backoff()
        self._has_warned = False
        self.warming_calls = 0

    def take(self, function: UserFunction, args: Any, kwargs: dict[str, Any]) -> Any:
        if not (self._always_records or torch.cuda.is_initialized()):
            self.stats.note_plain_call(_NO_GRAPHS)
            return function(*args, **kwargs)
        if _is_inside.get() or cuda.is_any_capturing():  # it becomes a part of the outer graph
            return function(*args, **kwargs)
        keywords = tuple(kwargs.items()) if kwargs else ()
        call = args, keywords
        choice = self.variants.choose(call)
        if choice.action is Action.REPLAY and not self.variants.peers.groups:
            return self._replay(choice.variant, choice.parts)

        is_paused = choice.action not in _SETTLED and (
            self._backoff.count_paused_call() or self._gives_up(call, choice)
        )
        choice, is_any_paused = self.variants.agree(call, choice, is_paused)
        if choice.action is Action.REPLAY:
            return self._replay(choice.variant, choice.parts)
        if choice.action is Action.PLAIN or (is_any_paused and choice.action is not Action.AUDIT):
            return self._run_plainly(function, call, choice, is_paused)
        return self._work(function, call, choice, takes_step=True)

    def can_work_ahead(self) -> bool:
        """Whether the device can capture a call without running it."""
        variant = self.variants.last_used
        backend = self._calls.backend(variant.observation.device) if variant else None
        return backend is not None and not backend.must_see_all

    def work_ahead(
        self,
        function: UserFunction,
        dry: UserFunction,
        call: Call,
        undoing: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """After a real call, warm up with `dry` and capture `function`, each time `undoing` it."""
        real = self.variants.all[0].observation
        unsettled = 0
        while True:
            last = self.variants.all[0]
            choice = self.variants.choose(call)
            if choice.variant is None or last.observation.fallback_reasons:
                unsettled += 1
            is_refused = choice.action is Action.CAPTURE and self._obstacles(last)
            is_stuck = not real.can_be_undone or unsettled > _SETTLING_CALLS or last.differences
            choice, is_over = self.variants.agree(call, choice, bool(is_refused or is_stuck))
            if is_over or choice.action in _SETTLED:
                return
            callee = function if choice.action is Action.CAPTURE else dry
            with undoing(), self.stats.counting_only_captures():
                self._work(callee, call, choice, takes_step=False)

    def _replay(self, variant: Any, parts: Any) -> Any:
        self.variants.move_to_front(variant)
        self.stats.replays += 1
        variant.audits.replays += 1
        return variant.graph.replay(parts)

    def _run_plainly(
        self, function: UserFunction, call: Call, choice: Choice, is_paused: bool
    ) -> Any:
        if choice.action is Action.PLAIN and choice.variant is not None:
            cause = _PERIODIC if choice.variant.has_backend else _NO_GRAPHS
        elif is_paused:
            cause = self._backoff.cause
        else:
            cause = "another rank runs without a graph"
        self.stats.note_plain_call(cause)
        variant = choice.variant or self.variants.last_used
        return self._calls.run_plainly(function, call, variant.observation if variant else None)

    def _work(self, function: UserFunction, call: Call, choice: Choice, takes_step: bool) -> Any:
        """Take a call that works towards a graph, or that audits one."""
        action, variant, parts = choice
        token = _is_inside.set(True)
        try:
            if variant is None or parts is None:
                return self._start_variant(function, call)
            self.variants.move_to_front(variant)
            if action is Action.CAPTURE:
                return self._capture(function, call, variant, parts, takes_step)
            if action is Action.OBSERVE:
                return self._observe(function, call, variant, parts)
            if action is Action.WARM_UP:
                return self._warm_up(function, call, variant, parts)
            return self._audit(function, call, variant, parts)
        except BaseException:
            # The other ranks, if they went on, start over with this one in the next call.
            self.variants.clear()
            raise
        finally:
            _is_inside.reset(token)

    def _start_variant(self, function: UserFunction, call: Call) -> Any:
        last = self.variants.last_used
        reason, calls = self.variants.background_of(call)
        self.variants.drop_dead()
        earlier = last.observation if last else None
        observation, result = self._calls.watch_on_originals(function, call, earlier)
        variant = Variant(observation, calls, reason)
        self.variants.add(variant)
        ends_warmup = calls + 1 >= max(self.variants.warmup, 2)
        is_confirmed = ends_warmup and observation.had_copies and not observation.fallback_reasons
        self._adopt(variant, observation, is_confirmed, is_miss=True)
        return result

    def _observe(self, function: UserFunction, call: Call, variant: Variant, parts: Parts) -> Any:
        last = variant.observation
        variant.drop_graph("another rank has started over")
        if last.fallback_reasons:
            observation, result = self._calls.watch_on_originals(function, call, last)
        else:
            observation, result = self._calls.watch_on_copies(function, call, parts, last)
        is_miss = bool(observation.fallback_reasons)
        is_confirmed = not (last.fallback_reasons or is_miss)
        self._adopt(variant, observation, is_confirmed, is_miss)
        return result

    def _adopt(
        self, variant: Variant, observation: Observation, is_confirmed: bool, is_miss: bool
    ) -> None:
        """Go by what a watched call has shown."""
        if observation.correct_device():
            is_confirmed = False
        backend = self._calls.backend(observation.device)
        is_first = variant.observation is observation
        captures_compiled_code = backend is not None and not backend.must_see_all
        if is_first and captures_compiled_code and observation.has_compiled_code:
            variant.await_compilation()
        variant.adopt(observation, is_confirmed, has_backend=backend is not None)
        self._count_warming_call(variant)
        self._backoff.note_watched(is_miss, self.stats.replays)
        self.variants.find_peers(variant)
        if backend is None and self._is_strict:
            raise RuntimeError(f"{self._name}() runs without a graph, since {_NO_GRAPHS}")

    def _warm_up(self, function: UserFunction, call: Call, variant: Variant, parts: Parts) -> Any:
        result = self._calls.warm_up(function, call, parts, variant.observation)
        variant.note_warm_up()
        self._count_warming_call(variant)
        return result

    def _count_warming_call(self, variant: Variant) -> None:
        self.warming_calls += 1
        self.stats.note_plain_call(_WARMING_UP if variant.has_backend else _NO_GRAPHS)

    def _capture(
        self, function: UserFunction, call: Call, variant: Variant, parts: Parts, takes_step: bool
    ) -> Any:
        observation, engines = variant.observation, variant.engines
        backend = self._calls.backend(observation.device)
        assert backend is not None and engines is not None
        self._refuse_obstacles(variant)
        variant.begin_capture()
        self.variants.make_room_for_a_graph()
        self.variants.peers.prepare(observation.device)
        self._backoff.note_capture(self.stats.replays)
        graph = Graph(observation, engines, variant.copying)
        result = graph.capture(function, call, parts, backend, takes_step)
        variant.end_capture(graph)
        if graph.difference is None:
            self.stats.note_capture(variant.reason)
            self.variants.note_graph(graph)
        else:
            self.stats.note_plain_call(f"{_UNWATCHED}, since {graph.difference}")
        return result

    def _audit(self, function: UserFunction, call: Call, variant: Variant, parts: Parts) -> Any:
        assert variant.graph is not None
        result, difference = audit(function, call, parts, variant.observation, variant.graph)
        self.stats.note_plain_call("an audit")
        if difference is not None:
            stale = variant.audits.replays
            raise RuntimeError(
                f"{self._name}() no longer does what its graph does: {difference}"
                f"{_UNWATCHED.capitalize()}. The last {stale} calls were replays and may have "
                "been stale; this one has run for real. Pass what changes as an argument."
            )
        variant.audits.note_audit()
        return result

    def _gives_up(self, call: Call, choice: Choice) -> bool:
        """Whether to go on without a graph for a while. If so, the user is told why."""
        if (variant := choice.variant or self.variants.last_used) is None:
            return False
        fallback_reasons = variant.observation.fallback_reasons
        is_miss = choice.variant is None or bool(fallback_reasons)
        if difference := variant.take_lasting_difference():
            cause = f"{_UNWATCHED}, since {difference}"
        elif not self._backoff.should_pause(is_miss, self.stats.replays):
            return False
        elif fallback_reasons:
            cause = fallback_reasons[0]
        elif is_miss:
            cause, _ = variant.difference(call)
        else:
            cause = variant.reason
        if variant.has_backend:
            self._refuse_obstacles(variant)
            self._report(cause)
        self._backoff.pause(cause if variant.has_backend else _NO_GRAPHS)
        return True

    def _obstacles(self, variant: Variant) -> list[str]:
        observation = variant.observation
        backend = self._calls.backend(observation.device)
        if backend is None:
            return observation.obstacles
        return observation.obstacles + backend.obstacles(observation)

    def _refuse_obstacles(self, variant: Variant) -> None:
        obstacles = self._obstacles(variant)
        if len(obstacles) == 1:
            raise RuntimeError(f"{self._name}() cannot be graphed: {obstacles[0]}")
        if obstacles:
            sentences = [each[0].upper() + each[1:] for each in obstacles]
            listed = "\n\n".join(f"{number}. {each}" for number, each in enumerate(sentences, 1))
            raise RuntimeError(
                f"{self._name}() cannot be graphed, for {len(obstacles)} reasons.\n\n{listed}"
            )

    def _report(self, cause: str) -> None:
        if self._is_strict:
            raise RuntimeError(f"{self._name}() has strict=True, but can have no graph: {cause}")
        if not self._has_warned:
            self._has_warned = True
            message = f"{self._name}() runs without a graph's speed: {cause}"
            warnings.warn(message, RuntimeWarning, frames.depth_of_caller())
