"""Takes each call of a graphed function: it replays a graph, or works towards one."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import torch

from compiled_optim._torch import cuda

from . import frames
from .audit import Schedule, audit
from .graph import Graph
from .history import History
from .inputs import Call
from .observation import Observation
from .options import Options
from .patience import Patience
from .real_calls import Function, RealCalls
from .templates import Parts
from .variant import Stage, Variant
from .variants import Choice, Variants

_WARMING_UP = "warming up"
_NO_GRAPHS = "its device has no graphs; a CPU needs compile=True or rehearse=True"
_PERIODIC = "an optimizer's periodic work was due"
_UNWATCHED = "something that cannot be watched, such as a file or a clock, has changed"
# In these, nothing more is needed to reach a graph.
_SETTLED = (Stage.PLAIN, Stage.AUDIT, Stage.REPLAY)
# So many calls may each set something up, such as DDP's buckets.
_SETTLING_CALLS = 4
_is_inside: ContextVar[bool] = ContextVar("is_inside_graphed", default=False)


class Update:
    def __init__(self, name: str, options: Options) -> None:
        self._name, self._is_strict = name, options.strict
        self._always_records = options.rehearse or options.compile or options.strict
        self.history, self.variants = History(), Variants(options)
        self._calls, self._patience = RealCalls(name, options), Patience()
        self._has_warned = False
        self.warming_calls = 0

    def take(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        if not (self._always_records or torch.cuda.is_initialized()):
            self.history.note_plain_call(_NO_GRAPHS)
            return function(*args, **kwargs)
        if _is_inside.get() or cuda.is_any_capturing():  # it becomes a part of the outer graph
            return function(*args, **kwargs)
        call = args, tuple(kwargs.items()) if kwargs else ()
        choice = self.variants.choose(call)
        if choice.stage is Stage.REPLAY and not self.variants.peers.groups:
            return self._replay(choice.variant, choice.parts)

        is_paused = choice.stage not in _SETTLED and (
            self._patience.waits() or self._gives_up(call, choice)
        )
        choice, is_any_paused = self.variants.agree(call, choice, is_paused)
        if choice.stage is Stage.REPLAY:
            return self._replay(choice.variant, choice.parts)
        if choice.stage is Stage.PLAIN or (is_any_paused and choice.stage is not Stage.AUDIT):
            return self._run_plainly(function, call, choice, is_paused)
        return self._work(function, call, choice, runs=True)

    def can_work_ahead(self) -> bool:
        """Whether the device can capture a call without running it."""
        variant = self.variants.last_used
        recorder = self._calls.recorder(variant.observation.device) if variant else None
        return recorder is not None and not recorder.must_see_all

    def work_ahead(
        self,
        function: Function,
        dry: Function,
        call: Call,
        undoing: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """After a real call, warm up with `dry` and capture `function`, each time `undoing` it."""
        real, unsettled = self.variants.all[0].observation, 0
        while True:
            last, choice = self.variants.all[0], self.variants.choose(call)
            unsettled += choice.variant is None or bool(last.observation.causes)
            is_refused = choice.stage is Stage.CAPTURE and self._obstacles(last)
            is_stuck = not real.can_be_undone or unsettled > _SETTLING_CALLS or last.differences
            choice, is_over = self.variants.agree(call, choice, bool(is_refused or is_stuck))
            if is_over or choice.stage in _SETTLED:
                return
            with undoing(), self.history.counting_only_captures():
                self._work(function if choice.stage is Stage.CAPTURE else dry, call, choice, False)

    def _replay(self, variant: Any, parts: Any) -> Any:
        self.variants.move_to_front(variant)
        self.history.replays += 1
        variant.audits.replays += 1
        return variant.graph.replay(parts)

    def _run_plainly(self, function: Function, call: Call, choice: Choice, is_paused: bool) -> Any:
        if choice.stage is Stage.PLAIN and choice.variant is not None:
            cause = _PERIODIC if choice.variant.has_recorder else _NO_GRAPHS
        else:
            cause = self._patience.cause if is_paused else "another rank runs without a graph"
        self.history.note_plain_call(cause)
        variant = choice.variant or self.variants.last_used
        return self._calls.run_plainly(function, call, variant.observation if variant else None)

    def _work(self, function: Function, call: Call, choice: Choice, runs: bool) -> Any:
        stage, variant, parts = choice
        token = _is_inside.set(True)
        try:
            if variant is None or parts is None:
                return self._start_variant(function, call)
            self.variants.move_to_front(variant)
            if stage is Stage.CAPTURE:
                return self._capture(function, call, variant, parts, runs)
            work = {Stage.OBSERVE: self._observe, Stage.WARM: self._warm, Stage.AUDIT: self._audit}
            return work[stage](function, call, variant, parts)
        except BaseException:
            # The other ranks, if they went on, start over with this one in the next call.
            self.variants.all.clear()
            raise
        finally:
            _is_inside.reset(token)

    def _start_variant(self, function: Function, call: Call) -> Any:
        last, (reason, calls) = self.variants.last_used, self.variants.background_of(call)
        self.variants.drop_dead()
        seen = self._calls.watch_as_given(function, call, last.observation if last else None)
        self.variants.add(variant := Variant(seen, calls, reason))
        is_last = calls + 1 >= max(self.variants.warmup, 2)
        variant.is_confirmed = is_last and seen.had_copies and not seen.causes
        return self._adopt(variant, seen, is_miss=True)

    def _observe(self, function: Function, call: Call, variant: Variant, parts: Parts) -> Any:
        last = variant.observation
        variant.drop_graph("another rank has started over")
        if last.causes:
            seen = self._calls.watch_as_given(function, call, last)
        else:
            seen = self._calls.watch_on_copies(function, call, parts, last)
        variant.is_confirmed = not (last.causes or seen.causes)
        return self._adopt(variant, seen, is_miss=bool(seen.causes))

    def _adopt(self, variant: Variant, seen: Observation, is_miss: bool) -> Any:
        """Go by what a watched call has shown, and return its result."""
        if seen.device != (device := seen.accelerator or torch.device("cpu")):
            seen.device, seen.obstacles, variant.is_confirmed = device, [], False
        recorder = self._calls.recorder(device)
        if variant.observation is seen and recorder is not None and not recorder.must_see_all:
            variant.is_compiled = not seen.has_compiled_code
        variant.observation, variant.has_recorder = seen, recorder is not None
        self._count_warming_call(variant)
        self._patience.note_watched(is_miss, self.history.replays)
        self.variants.find_peers(variant)
        if recorder is None and self._is_strict:
            raise RuntimeError(f"{self._name}() runs without a graph, since {_NO_GRAPHS}")
        return seen.take_result()

    def _warm(self, function: Function, call: Call, variant: Variant, parts: Parts) -> Any:
        result = self._calls.warm_up(function, call, parts, variant.observation)
        variant.is_compiled = True
        self._count_warming_call(variant)
        return result

    def _count_warming_call(self, variant: Variant) -> None:
        variant.calls += 1
        self.warming_calls += 1
        self.history.note_plain_call(_WARMING_UP if variant.has_recorder else _NO_GRAPHS)

    def _capture(
        self, function: Function, call: Call, variant: Variant, parts: Parts, runs: bool
    ) -> Any:
        seen, engines = variant.observation, variant.engines
        recorder = self._calls.recorder(seen.device)
        assert recorder is not None and engines is not None
        self._refuse_obstacles(variant)
        variant.was_captured, variant.graph = True, None
        self.variants.make_room_for_a_graph()
        self.variants.peers.prepare(seen.device)
        self._patience.note_capture(self.history.replays)
        graph = Graph(seen, engines, variant.copying)
        result = graph.capture(function, call, parts, recorder, runs)
        if graph.difference is None:
            variant.graph, variant.audits, variant.differences = graph, Schedule(), []
            self.history.note_capture(variant.reason)
            self.variants.note_graph(graph)
        else:
            variant.differences.append(graph.difference)
            variant.is_confirmed = False
            self.history.note_plain_call(f"{_UNWATCHED}, since {graph.difference}")
        return result

    def _audit(self, function: Function, call: Call, variant: Variant, parts: Parts) -> Any:
        assert variant.graph is not None
        result, difference = audit(function, call, parts, variant.observation, variant.graph)
        self.history.note_plain_call("an audit")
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
        causes = variant.observation.causes
        is_miss = choice.variant is None or bool(causes)
        if len(variant.differences) > 1:
            cause = f"{_UNWATCHED}, since {variant.differences.pop()}"
        elif not self._patience.is_spent(is_miss, self.history.replays):
            return False
        elif causes:
            cause = causes[0]
        else:
            cause = variant.difference(call)[0] if is_miss else variant.reason
        if variant.has_recorder:
            self._refuse_obstacles(variant)
            self._report(cause)
        self._patience.pause(cause if variant.has_recorder else _NO_GRAPHS)
        return True

    def _obstacles(self, variant: Variant) -> list[str]:
        seen = variant.observation
        recorder = self._calls.recorder(seen.device)
        return [*seen.obstacles, *(recorder.obstacles(seen) if recorder else ())]

    def _refuse_obstacles(self, variant: Variant) -> None:
        obstacles = self._obstacles(variant)
        if len(obstacles) == 1:
            raise RuntimeError(f"{self._name}() cannot be graphed: {obstacles[0]}")
        if obstacles:
            listed = "\n\n".join(f"{n}. I{each[1:]}" for n, each in enumerate(obstacles, 1))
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
