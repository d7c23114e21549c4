"""Takes each call of a graphed function: it replays a graph, or works towards one."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from .._torch import cuda, parallel
from . import devices, frames, inputs, outcome, recorders, templates
from .audit import Schedule, audit
from .graph import Graph
from .history import History
from .inputs import Call, Inputs
from .observation import Observation
from .obstacles import Checks
from .patience import Patience
from .ranks import Peers
from .recorders import Recorder
from .runs import Run
from .templates import Parts
from .variant import Stage, Variant

# Each graph keeps its own activations and gradients, so only a few are remembered.
KEPT_GRAPHS, KEPT_VARIANTS = 4, 8
# So many calls may each set something up, such as DDP's buckets.
_SETTLING_CALLS = 4
_is_inside: ContextVar[bool] = ContextVar("is_inside_graphed", default=False)


class Options(NamedTuple):
    warmup: int
    rehearse: bool
    compile: bool
    strict: bool
    process_group: Any

    def check(self) -> None:
        check_count("warmup", self.warmup)
        group = self.process_group
        if group is not None and not isinstance(group, torch.distributed.ProcessGroup):
            raise TypeError(f"process_group must be a group that this rank is in, not {group!r}")
        for name in ("rehearse", "compile", "strict"):
            if not isinstance(value := getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {value!r}")


class _Choice(NamedTuple):
    stage: Stage
    variant: Variant | None = None
    parts: Parts | None = None


_NO_VARIANT = _Choice(Stage.UNSUITED)


def is_inside_graphed() -> bool:
    """Whether the work that runs now is, or will be, part of an outer graph."""
    return _is_inside.get() or cuda.is_any_capturing()


class Update:
    def __init__(self, name: str, options: Options) -> None:
        self._name, self._options = name, options
        self._always_records = options.rehearse or options.compile or options.strict
        self.history = History()
        # Every rank lists the same variants in the same order, the last used first.
        self.variants: list[Variant] = []
        self._patience, self._peers = Patience(), Peers([], [], None)
        self._recorders: dict[torch.device, Recorder | None] = {}
        self._warmup, self._has_warned = options.warmup, False
        self.warming_calls = 0

    def take(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if not (self._always_records or torch.cuda.is_initialized()):
            self.history.note_plain_call(_NO_GRAPHS)
            return function(*args, **kwargs)
        if is_inside_graphed():
            return function(*args, **kwargs)
        call = args, tuple(kwargs.items()) if kwargs else ()
        stage, variant, parts = choice = self._choose(call)
        if stage is Stage.REPLAY and not self._peers.groups:
            return self._replay(variant, parts)
        return self._advance(function, call, choice)

    def can_work_ahead(self) -> bool:
        """Whether the device can capture a call without running it."""
        recorder = self._recorder(self.variants[0].observation.device) if self.variants else None
        return recorder is not None and not recorder.must_see_all

    def work_ahead(
        self,
        function: Callable[..., Any],
        dry: Callable[..., Any],
        call: Call,
        undoing: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """After a real call, warm up with `dry` and capture `function`, each time `undoing` it."""
        real, unsettled = self.variants[0].observation, 0
        while True:
            last, choice = self.variants[0], self._choose(call)
            unsettled += choice.variant is None or bool(last.observation.causes)
            is_refused = choice.stage is Stage.CAPTURE and self._obstacles(last)
            is_stuck = not real.can_be_undone or unsettled > _SETTLING_CALLS or last.differences
            is_done = choice.stage in (Stage.PLAIN, Stage.AUDIT, Stage.REPLAY)
            choice, is_over = self._agree(call, choice, bool(is_refused or is_stuck or is_done))
            if is_over:
                return
            with undoing(), self.history.counting_only_captures():
                self._work(function if choice.stage is Stage.CAPTURE else dry, call, choice, False)

    def _choose(self, call: Call) -> _Choice:
        for variant in self.variants:
            if (parts := variant.match(call)) is not None:
                stage = variant.stage(parts, self._warmup)
                if stage > Stage.UNSUITED:
                    return _Choice(stage, variant, parts)
        return _NO_VARIANT

    def _replay(self, variant: Any, parts: Any) -> Any:
        if variant is not self.variants[0]:
            self._move_to_front(variant)
        self.history.replays += 1
        variant.audits.replays += 1
        return variant.graph.replay(parts)

    def _advance(self, function: Callable[..., Any], call: Call, choice: _Choice) -> Any:
        is_paused = choice.stage not in (Stage.PLAIN, Stage.AUDIT, Stage.REPLAY) and (
            self._patience.waits() or self._gives_up(call, choice)
        )
        (stage, variant, parts), is_any_paused = self._agree(call, choice, is_paused)
        if stage is Stage.REPLAY:
            return self._replay(variant, parts)
        if stage is Stage.PLAIN or (is_any_paused and stage is not Stage.AUDIT):
            if stage is Stage.PLAIN and variant is not None:
                cause = _PERIODIC if variant.has_recorder else _NO_GRAPHS
            else:
                cause = self._patience.cause if is_paused else "another rank runs without a graph"
            self.history.note_plain_call(cause)
            return self._run_plain(function, call, variant)
        return self._work(function, call, _Choice(stage, variant, parts), runs=True)

    def _work(self, function: Callable[..., Any], call: Call, choice: _Choice, runs: bool) -> Any:
        stage, variant, parts = choice
        token = _is_inside.set(True)
        try:
            if variant is None or parts is None:
                return self._start_variant(function, call)
            self._move_to_front(variant)
            if stage is Stage.CAPTURE:
                return self._capture(function, call, variant, parts, runs)
            work = {Stage.OBSERVE: self._observe, Stage.WARM: self._warm, Stage.AUDIT: self._audit}
            return work[stage](function, call, variant, parts)
        except BaseException:
            # The other ranks, if they went on, start over with this one in the next call.
            self.variants.clear()
            raise
        finally:
            _is_inside.reset(token)

    def _agree(self, call: Call, choice: _Choice, flag: bool) -> tuple[_Choice, bool]:
        """The choice that suits every rank, and whether any of them has raised the flag."""
        if not self._peers.groups:
            return choice, flag
        choices = [self._ask(variant, call, choice) for variant in self.variants]
        stages = [each.stage for each in choices] + [Stage.UNSUITED] * (
            KEPT_VARIANTS - len(choices)
        )
        has_any, is_calm, *lowest = self._peers.lowest([bool(choices), not flag, *stages])
        pairs = [*zip(choices, map(Stage, lowest), strict=False)] if has_any else []
        kept = [(each, stage) for each, stage in pairs if stage is not Stage.DEAD]
        self.variants[:] = [each.variant for each, _ in kept]  # type: ignore[misc]
        suited = (each._replace(stage=stage) for each, stage in kept if stage > Stage.UNSUITED)
        return next(suited, _NO_VARIANT), not is_calm

    def _ask(self, variant: Variant, call: Call, known: _Choice) -> _Choice:
        if variant is known.variant:
            return known
        if (parts := variant.match(call)) is None:
            is_dead = known.variant is None and variant.is_dead()
            return _Choice(Stage.DEAD if is_dead else Stage.UNSUITED, variant)
        return _Choice(variant.stage(parts, self._warmup), variant, parts)

    def _gives_up(self, call: Call, choice: _Choice) -> bool:
        variant = choice.variant or (self.variants[0] if self.variants else None)
        if variant is None:
            return False
        causes = variant.observation.causes
        is_miss = choice.variant is None or bool(causes)
        if len(variant.differences) > 1:
            cause = f"{_UNWATCHED}, since {variant.differences.pop()}"
        elif self._patience.is_spent(is_miss, self.history.replays):
            cause = (
                causes[0] if causes else variant.difference(call)[0] if is_miss else variant.reason
            )
        else:
            return False
        if variant.has_recorder:
            self._refuse_obstacles(variant)
            self._report(f"runs without a graph's speed: {cause}")
        self._patience.pause(cause if variant.has_recorder else _NO_GRAPHS)
        return True

    def _start_variant(self, function: Callable[..., Any], call: Call) -> Any:
        last = self.variants[0] if self.variants else None
        reason, calls = last.difference(call)[0] if last else "the first calls", 0
        for each in reversed(self.variants):
            # What a first call sets up, or the gradients that it leaves, prolong no warm-up.
            if not each.was_captured and each.difference(call)[1] and each.calls >= calls:
                reason, calls = each.reason, each.calls
        if not self._peers.groups:
            self.variants[:] = [each for each in self.variants if not each.is_dead()]
        observation = self._watch_as_given(function, call, last)
        variant = Variant(observation, calls, reason)
        if len(self.variants) >= KEPT_VARIANTS:
            spare = (each for each in reversed(self.variants) if not each.was_captured)
            self.variants.remove(next(spare, self.variants[-1]))
        self.variants.insert(0, variant)
        is_last = calls + 1 >= max(self._warmup, 2)
        variant.is_confirmed = is_last and observation.had_copies and not observation.causes
        return self._adopt(variant, observation, is_miss=True)

    def _observe(
        self, function: Callable[..., Any], call: Call, variant: Variant, parts: Parts
    ) -> Any:
        last = variant.observation
        variant.drop_graph("another rank has started over")
        if last.causes:
            observation = self._watch_as_given(function, call, variant)
        else:
            run = Run(call, last.inputs, parts, last.inputs.copies(parts, last.device))
            observation = self._watch(function, run, last.device, last.footprint.tensors)
        variant.is_confirmed = not (last.causes or observation.causes)
        return self._adopt(variant, observation, is_miss=bool(observation.causes))

    def _watch_as_given(
        self, function: Callable[..., Any], call: Call, last: Variant | None
    ) -> Observation:
        """Until it is known what a call writes, only the caller's own tensors are safe to use."""
        run, device = self._run_as_given(function, call, last)
        return self._watch(function, run, device, [])

    def _run_as_given(
        self, function: Callable[..., Any], call: Call, last: Variant | None
    ) -> tuple[Run, torch.device]:
        described = Inputs(call)
        parts = described.parts
        if last and last.observation.footprint.is_intact():
            device = last.observation.device
        else:
            device = devices.likely_device(function, call, parts.tensors)
        moved = {
            id(tensor): inputs.copy_to(device, tensor)
            for tensor in parts.tensors
            if tensor.is_cpu and device.type != "cpu"
        }
        return Run(call, described, parts, [moved.get(id(x), x) for x in parts.tensors]), device

    def _watch(
        self, function: Callable[..., Any], run: Run, device: torch.device, known: list[Any]
    ) -> Observation:
        recorder = self._recorder(device)
        checks = Checks(device, recorder is not None and recorder.must_see_all)
        with recorder.warming_up(known) if recorder else nullcontext():
            return Observation(function, run, checks)

    def _adopt(self, variant: Variant, observation: Observation, is_miss: bool) -> Any:
        if observation.device != (device := observation.accelerator or torch.device("cpu")):
            observation.device, observation.obstacles, variant.is_confirmed = device, [], False
        recorder, is_first = self._recorder(device), variant.observation is observation
        variant.observation, variant.has_recorder = observation, recorder is not None
        variant.calls += 1
        self.warming_calls += 1
        if is_first and recorder is not None and not recorder.must_see_all:
            variant.is_compiled = not observation.has_compiled_code
        self._patience.note_watched(is_miss, self.history.replays)
        self.history.note_plain_call(_WARMING_UP if recorder else _NO_GRAPHS)
        self._find_peers(variant)
        if recorder is None and self._options.strict:
            raise RuntimeError(f"{self._name}() runs without a graph, since {_NO_GRAPHS}")
        return observation.take_result()

    def _warm(
        self, function: Callable[..., Any], call: Call, variant: Variant, parts: Parts
    ) -> Any:
        seen = variant.observation
        recorder = self._recorder(seen.device)
        assert recorder is not None
        run = Run(call, seen.inputs, parts, seen.inputs.copies(parts, seen.device))
        with recorder.warming_up(seen.footprint.tensors), recorder.unrecorded():
            result = run.start(function)
        if seen.outcome.difference(result, run.parts) is None:
            result = seen.outcome.copy_of_result(result, run.parts)
        else:
            result = outcome.detached(result, templates.is_data_container)
        run.finish(seen.outcome, seen.changed_inputs)
        variant.calls, variant.is_compiled = variant.calls + 1, True
        self.warming_calls += 1
        self.history.note_plain_call(_WARMING_UP)
        return result

    def _capture(
        self, function: Callable[..., Any], call: Call, variant: Variant, parts: Parts, runs: bool
    ) -> Any:
        seen = variant.observation
        recorder, engines = self._recorder(seen.device), variant.engines
        assert recorder is not None and engines is not None
        self._refuse_obstacles(variant)
        variant.was_captured, variant.graph = True, None
        for other in [each for each in self.variants if each.graph][KEPT_GRAPHS - 1 :]:
            other.drop_graph(
                f"it needs more than {KEPT_GRAPHS} graphs. Pad its arguments to a few shapes"
            )
        self._peers.prepare(seen.device)
        self._patience.note_capture(self.history.replays)
        graph = Graph(seen, engines, variant.copying)
        result = graph.capture(function, call, parts, recorder, runs)
        if graph.difference is not None:
            variant.differences.append(graph.difference)
            variant.is_confirmed = False
            self.history.note_plain_call(f"{_UNWATCHED}, since {graph.difference}")
            return result
        variant.graph, variant.audits, variant.differences = graph, Schedule(), []
        self.history.note_capture(variant.reason)
        self._warmup = self._options.warmup
        for other in self.variants if graph.left.hands_out_memory else ():
            if other.graph is not None and other.graph.fed.copies:
                other.copying.fed = False
                other.drop_graph("it can now take its gradients from another graph")
        return result

    def _audit(
        self, function: Callable[..., Any], call: Call, variant: Variant, parts: Parts
    ) -> Any:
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

    def _run_plain(self, function: Callable[..., Any], call: Call, variant: Variant | None) -> Any:
        last = variant or (self.variants[0] if self.variants else None)
        if last is not None and not last.has_recorder and last.observation.device.type == "cpu":
            return function(*call[0], **dict(call[1]))
        run, device = self._run_as_given(function, call, last)
        recorder = self._recorder(device)
        with recorder.warming_up([]) if recorder else nullcontext():
            result = run.start(function)
        run.finish(None)
        given = {*map(id, run.parts.owners)}
        return outcome.detached(
            result, lambda x: id(x) not in given and templates.is_data_container(x)
        )

    def _obstacles(self, variant: Variant) -> list[str]:
        recorder = self._recorder(variant.observation.device)
        seen = variant.observation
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

    def _report(self, message: str) -> None:
        if self._options.strict:
            raise RuntimeError(f"with strict=True, {self._name}() may not go on, for it {message}")
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"{self._name}() {message}", RuntimeWarning, frames.depth_of_caller())

    def _find_peers(self, variant: Variant) -> None:
        if parallel.is_initialized():
            seen, group = variant.observation, self._options.process_group
            peers = Peers(seen.modules, seen.footprint.tensors, group)
            if peers.groups != self._peers.groups:
                # Until now each rank has kept variants of its own.
                self.variants[:], variant.calls = [variant], 1
            self._peers = peers
            is_first = not any(each.was_captured for each in self.variants)
            self._warmup = max(self._options.warmup, peers.least_warmup(is_first))

    def _move_to_front(self, variant: Variant) -> None:
        self.variants.remove(variant)
        self.variants.insert(0, variant)

    def _recorder(self, device: torch.device) -> Recorder | None:
        if device not in self._recorders:
            rehearse, compile = self._options.rehearse, self._options.compile
            self._recorders[device] = recorders.recorder_for(device, rehearse, compile, self._name)
        return self._recorders[device]


_WARMING_UP = "warming up"
_NO_GRAPHS = "its device has no graphs; a CPU needs compile=True or rehearse=True"
_PERIODIC = "an optimizer's periodic work was due"
_UNWATCHED = "something that cannot be watched, such as a file or a clock, has changed"


def check_count(name: str, count: Any) -> None:
    if not isinstance(count, int) or count < 1:
        raise ValueError(f"{name} must be a whole number, at least 1, not {count!r}")
