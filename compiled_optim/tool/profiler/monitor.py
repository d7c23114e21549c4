"""Times every optimizer's steps through torch's global step hooks, and finds the iterations."""

import functools
import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer

from compiled_optim._torch import private
from compiled_optim._torch.private import dynamo_compile_count, untraced
from compiled_optim.core.base import BaseOptimizer
from compiled_optim.core.rule_optimizer import RuleOptimizer
from compiled_optim.integrations.equivalents import torch_class_of
from compiled_optim.integrations.parameters import params_of
from compiled_optim.integrations.switch import functions
from compiled_optim.integrations.switch.delegate import make_delegate
from compiled_optim.integrations.switch.notices import public_name
from compiled_optim.integrations.switch.status import profiler
from compiled_optim.integrations.switch.switched import switches
from compiled_optim.tool.bench.timing import synchronize

from .measurements import IterationStats, OptimizerStats, kind_of
from .narrowing import narrower_state_bytes
from .origins import Origin
from .trace import Trace
from .turns import Mode, Turns


class StopProfiling(BaseException):
    """Ends the profiled code, past any `except Exception` of its own."""


@dataclass
class TimedCall:
    """A call in progress: a step if it has an optimizer, or else a closure, clipping or the like.

    The time of the calls inside it does not count as its own.
    """

    optimizer: Optimizer | None = None
    frame: FrameType | None = None
    seconds: float = 0.0
    compilations: int = 0
    wraps: set[str] = field(default_factory=set)


@dataclass
class TrackedOptimizer:
    """One optimizer, with the statistics that it shares with the others of its kind."""

    cls: type
    stats: OptimizerStats
    is_first_of_kind: bool
    steps: int = 0
    last_step_ended: float = 0.0


class ThreadState(threading.local):
    """One thread's calls in progress, and the clock and counters when it last did bookkeeping."""

    def __init__(self) -> None:
        self.calls: list[TimedCall] = []
        self.clock = 0.0
        self.compilations = 0
        self.operations = 0


class Monitor:
    """Times the steps and the other parts of an update, and divides the run into iterations.

    An iteration ends with each step of the leader, which is the optimizer that steps most often.
    """

    def __init__(
        self,
        origins: Mapping[Optimizer, Origin],
        turns: Turns,
        step_limit: int | None,
        trace: Trace | None,
    ) -> None:
        self.turns = turns
        self.iterations = IterationStats()
        # In the order of their first steps' ends.
        self.stats: list[OptimizerStats] = []
        self.stopping = False
        self.on_new_optimizer: Callable[[Optimizer], None] = lambda optimizer: None
        self._origins = origins
        self._step_limit = step_limit
        self._trace = trace
        self._by_kind: dict[object, OptimizerStats] = {}
        self._tracked: WeakKeyDictionary[Optimizer, TrackedOptimizer] = WeakKeyDictionary()
        self._leader: Callable[[], Optimizer | None] = lambda: None
        # The ids of the other optimizers that have stepped in this iteration.
        self._have_stepped: set[int] = set()
        self._iteration_began: float | None = None
        self._thread = ThreadState()
        self._lock = threading.RLock()
        self._process = os.getpid()
        self._gpus: set[torch.device] = set()
        # The profiler's own work, during which its clock stands still.
        self._own_seconds = 0.0
        dynamo_compile_count()  # its first call imports Dynamo
        self._began = time.perf_counter()

    def clock(self) -> float:
        """The seconds that the script has taken so far."""
        return time.perf_counter() - self._began - self._own_seconds

    def exclude(self, seconds: float) -> None:
        """Count `seconds` that have just passed as the profiler's own, not as the script's."""
        self._own_seconds += seconds

    @contextmanager
    def untimed(self) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            self.exclude(time.perf_counter() - began)

    def stats_of(self, optimizer: Optimizer) -> OptimizerStats:
        return self._track(optimizer).stats

    @contextmanager
    def attached(self) -> Iterator[None]:
        report_error = threading.excepthook

        def unless_stopped(args: Any) -> None:
            if args.exc_type is not StopProfiling:
                report_error(args)

        threading.excepthook = unless_stopped
        try:
            with ExitStack() as undo:
                undo.enter_context(private.timing_hooks(self._before_step, self._after_step))
                functions.wrap_each(self._timed, undo)
                yield
        finally:
            self._process = -1  # this disables any of our wrappers that the script has kept
            if threading.excepthook is unless_stopped:
                threading.excepthook = report_error

    def _should_ignore(self) -> bool:
        """A forked child reports to nobody, and a step that is being captured does not run."""
        if os.getpid() != self._process:
            return True
        return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()

    def _track(self, optimizer: Optimizer) -> TrackedOptimizer:
        tracked = self._tracked.get(optimizer)
        if tracked is None or tracked.cls is not type(optimizer):  # `convert` changes the class
            self.on_new_optimizer(optimizer)
            new = OptimizerStats(public_name(type(optimizer)), self._origins.get(optimizer))
            stats = self._by_kind.setdefault(kind_of(optimizer), new)
            tracked = TrackedOptimizer(type(optimizer), stats, is_first_of_kind=stats is new)
            self._tracked[optimizer] = tracked
            stats.optimizers += 1
            devices = {param.device for param in params_of(optimizer)}
            self._gpus |= {device for device in devices if device.type == "cuda"}
            if self._gpus:
                self.turns.join(Mode.SYNCHRONIZED)
        return tracked

    @untraced
    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        if self._should_ignore():
            return None
        with self._bookkeeping() as calls:
            self._stop_if_due()
            self._track(optimizer)
            if callable(kwargs.get("closure")):
                kwargs = {**kwargs, "closure": self._timed(None, kwargs["closure"])}
            elif len(args) > 1 and callable(args[1]):
                args = (args[0], self._timed(None, args[1]), *args[2:])
            # A subclass that calls `super().step()` passes through the hooks twice.
            if not calls or calls[-1].optimizer is not optimizer:
                calls.append(TimedCall(optimizer, _hooks_caller()))
        return args, kwargs

    @untraced
    def _after_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if self._should_ignore():
            return
        ends_turn = self.turns.is_boundary and self._ends_iteration(optimizer)
        with self._bookkeeping(synchronizes=ends_turn) as calls:
            if calls and calls[-1].frame is _hooks_caller():
                self._record(optimizer, calls.pop())
            self._stop_if_due()

    def _timed(self, part: str | None, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `function`, so that its time counts for `part` and not for a step around it.

        A closure has None as its part, since it is the forward and backward pass.
        """

        @untraced
        def enter() -> TimedCall | None:
            if self._should_ignore():
                return None
            with self._bookkeeping() as calls:
                calls.append(TimedCall())
                return calls[-1]

        @untraced
        def leave(call: TimedCall | None) -> None:
            if call is not None:
                with self._bookkeeping() as calls:
                    calls.pop()
                    if part is not None:
                        self._count(part, call.seconds)

        @functools.wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Any:
            if part is not None and torch.compiler.is_dynamo_compiling():
                return function(*args, **kwargs)
            call = enter()
            try:
                return function(*args, **kwargs)
            finally:
                leave(call)

        return timed

    def _count(self, part: Hashable, seconds: float, is_typical: bool = True) -> None:
        self.iterations.count_call(part)
        mode = self.turns.mode
        is_plain = mode is Mode.SYNCHRONIZED or (mode is Mode.PLAIN and not self._gpus)
        is_first = self._iteration_began is None
        if is_plain and is_typical and not (is_first or self._is_tracing()):
            self.iterations.add_plain_cost(part, seconds)

    def _record(self, optimizer: Optimizer, call: TimedCall) -> None:
        tracked = self._track(optimizer)
        stats = tracked.stats
        now = self._thread.clock
        tracked.steps += 1
        stats.steps.add(call.seconds)
        self._count(stats, call.seconds, is_typical=stats.steps.count > 1)
        if stats.steps.count == 1:
            self.stats.append(stats)
            stats.first_step_seconds = call.seconds
        if tracked.steps > 1:
            stats.recompiles += call.compilations
            if not (self._is_tracing() or self.turns.is_building):
                stats.intervals.add(now - tracked.last_step_ended)
        tracked.last_step_ended = now
        # Measuring at each power of two is rare, yet comes soon after groups or state have grown.
        if tracked.is_first_of_kind and tracked.steps.bit_count() == 1:
            self._measure_sizes(optimizer, stats)
        stats.not_switched = _why_not_switched(optimizer)
        stats.wraps |= call.wraps
        outer_steps = [outer for outer in self._thread.calls if outer.optimizer is not None]
        if outer_steps:
            outer_steps[-1].wraps.add(stats.name)
        elif self._ends_iteration(optimizer):
            self._end_iteration(optimizer, now)
        else:
            self._have_stepped.add(id(optimizer))
        if self._trace:
            self._trace.after_step(tracked.steps)
        if tracked.steps == self._step_limit:
            self.stopping = True

    def _measure_sizes(self, optimizer: Optimizer, stats: OptimizerStats) -> None:
        before = stats.state_bytes
        stats.note_sizes(optimizer)
        if stats.state_bytes == before or not self.turns.is_comparing:
            return
        switch = switches.get(id(optimizer))
        with suppress(TypeError, ValueError, KeyError):  # ours would refuse it
            ours: Optimizer = optimizer
            if switch is not None and switch.refusal is None:
                torch_class = torch_class_of(type(optimizer))
                ours = switch.delegate or make_delegate(optimizer, torch_class, {"compile": False})
            if isinstance(ours, RuleOptimizer):
                stats.narrower_state_bytes = narrower_state_bytes(optimizer, ours)

    def _ends_iteration(self, optimizer: Optimizer) -> bool:
        """An optimizer that steps twice within one iteration becomes the leader."""
        leader = self._leader()
        return leader is None or leader is optimizer or id(optimizer) in self._have_stepped

    def _end_iteration(self, leader: Optimizer, now: float) -> None:
        began = self._iteration_began
        self._iteration_began = now
        self._leader = weakref.ref(leader)
        operations_before = self._thread.operations
        self._thread.operations = private.autograd_operations()
        if not self._is_tracing():
            if began is not None:
                operations = self._thread.operations - operations_before
                self.iterations.add_iteration(now - began, self.turns, operations)
            self.turns.end_iteration(now - (began or 0.0))
        self.iterations.begin_iteration()
        self._have_stepped.clear()
        if self.turns.is_comparing:
            profiler.is_suspended = self.turns.mode is not Mode.SWITCHED

    def _is_tracing(self) -> bool:
        return self._trace is not None and self._trace.active

    def _stop_if_due(self) -> None:
        if self.stopping and not self._thread.calls:
            raise StopProfiling

    @contextmanager
    def _bookkeeping(self, synchronizes: bool = False) -> Iterator[list[TimedCall]]:
        """Stop the script's clock for the block, and yield this thread's calls in progress.

        The time since the thread's last bookkeeping goes to its innermost call.
        """
        if synchronizes or self.turns.mode is Mode.SYNCHRONIZED:
            for device in list(self._gpus):
                synchronize(device)
        with self._lock:
            paused_at = time.perf_counter()
            clock = paused_at - self._began - self._own_seconds
            thread = self._thread
            calls = thread.calls
            # A step that raised never reached its post hook.
            while calls and calls[-1].frame and calls[-1].frame not in _stack():
                calls.pop()
            if calls:
                calls[-1].seconds += clock - thread.clock
                calls[-1].compilations += dynamo_compile_count() - thread.compilations
            thread.clock = clock
            try:
                yield calls
            finally:
                thread.compilations = dynamo_compile_count()
                self.exclude(time.perf_counter() - paused_at)


def _stack() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))


def _hooks_caller() -> FrameType | None:
    """The frame of the `step` wrapper that is running our hook, which identifies that call."""
    return next(filter(private.calls_step_hooks, _stack()), None)


def _why_not_switched(optimizer: Optimizer) -> str | None:
    if isinstance(optimizer, BaseOptimizer):
        return "it is one of ours already"
    if (switch := switches.get(id(optimizer))) is None:
        return "there is no equivalent"
    if not (switch.steps or switch.refusal):
        return "it never calls torch's step"
    return switch.refusal
