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
from compiled_optim.integrations.switch import functions
from compiled_optim.integrations.switch.delegate import make_delegate
from compiled_optim.integrations.switch.enabling import status
from compiled_optim.integrations.switch.notices import public_name
from compiled_optim.integrations.switch.switched import stock_class, switches
from compiled_optim.tool.bench.timing import synchronize

from .narrowing import narrower_state_bytes
from .places import Place
from .record import Iterations, Mean, Row, kind_of
from .trace import Trace
from .turns import Turns, Way


class StopProfiling(BaseException):
    """Ends the profiled code, past any `except Exception` of its own."""


@dataclass
class Call:
    """A step in progress, or with no optimizer another call. Nested calls are not charged to it."""

    optimizer: Optimizer | None = None
    frame: FrameType | None = None
    seconds: float = 0.0
    compilations: int = 0
    wraps: set[str] = field(default_factory=set)


@dataclass
class Member:
    """One optimizer of a row."""

    cls: type
    row: Row
    is_first: bool
    steps: int = 0
    last_step_ended: float = 0.0


class Strand(threading.local):
    """What one thread is in the middle of, and where the clock and Dynamo's count then stood."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.clock = 0.0
        self.compilations = 0
        self.operations = 0


class Recorder:
    """An iteration ends with each step of the optimizer that steps most often."""

    def __init__(
        self,
        places: Mapping[Optimizer, Place],
        turns: Turns,
        limit: int | None,
        trace: Trace | None,
    ) -> None:
        self.turns, self.iterations = turns, Iterations()
        # In the order of their first steps' ends.
        self.rows: list[Row] = []
        self.stopping = False
        self.on_new_optimizer: Callable[[Optimizer], None] = lambda optimizer: None
        self._places, self._limit, self._trace = places, limit, trace
        self._by_kind: dict[Hashable, Row] = {}
        self._members: WeakKeyDictionary[Optimizer, Member] = WeakKeyDictionary()
        self._leader: Callable[[], Optimizer | None] = lambda: None
        self._have_stepped: set[int] = set()
        self._iteration_began: float | None = None
        self._strand = Strand()
        self._lock = threading.RLock()
        self._process = os.getpid()
        self._gpus: set[torch.device] = set()
        # The profiler's own work, during which its clock stands still.
        self._own_seconds = 0.0
        dynamo_compile_count()  # its first call imports Dynamo
        self._began = time.perf_counter()

    def clock(self) -> float:
        return time.perf_counter() - self._began - self._own_seconds

    def leave_out(self, seconds: float) -> None:
        self._own_seconds += seconds

    @contextmanager
    def aside(self) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        finally:
            self.leave_out(time.perf_counter() - began)

    def row_of(self, optimizer: Optimizer) -> Row:
        return self._member(optimizer).row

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
            self._process = -1  # whoever has kept one of our wrappers
            if threading.excepthook is unless_stopped:
                threading.excepthook = report_error

    def _is_blind(self) -> bool:
        """A forked child reports to nobody, and a step that is being captured does not run."""
        if os.getpid() != self._process:
            return True
        return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()

    def _member(self, optimizer: Optimizer) -> Member:
        member = self._members.get(optimizer)
        if member is None or member.cls is not type(optimizer):  # `convert` changes the class
            self.on_new_optimizer(optimizer)
            new = Row(public_name(type(optimizer)), self._places.get(optimizer))
            row = self._by_kind.setdefault(kind_of(optimizer), new)
            member = self._members[optimizer] = Member(type(optimizer), row, row is new)
            row.optimizers += 1
            devices = {param.device for param in functions.params_of(optimizer)}
            self._gpus |= {device for device in devices if device.type == "cuda"}
            if self._gpus:
                self.turns.join(Way.WAITING)
        return member

    @untraced
    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        if self._is_blind():
            return None
        with self._paused() as calls:
            self._stop_if_due()
            self._member(optimizer)
            if callable(kwargs.get("closure")):
                kwargs = {**kwargs, "closure": self._timed(None, kwargs["closure"])}
            elif len(args) > 1 and callable(args[1]):
                args = (args[0], self._timed(None, args[1]), *args[2:])
            # A subclass that calls `super().step()` passes through the hooks twice.
            if not calls or calls[-1].optimizer is not optimizer:
                calls.append(Call(optimizer, _hooks_caller()))
        return args, kwargs

    @untraced
    def _after_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if self._is_blind():
            return
        with self._paused(self.turns.is_boundary and self._leads(optimizer)) as calls:
            if calls and calls[-1].frame is _hooks_caller():
                self._record(optimizer, calls.pop())
            self._stop_if_due()

    def _timed(self, part: str | None, function: Callable[..., Any]) -> Callable[..., Any]:
        """A closure is the forward and backward pass, which counts for no part."""

        @untraced
        def enter() -> Call | None:
            if self._is_blind():
                return None
            with self._paused() as calls:
                calls.append(Call())
                return calls[-1]

        @untraced
        def leave(call: Call | None) -> None:
            if call is not None:
                with self._paused() as calls:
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
        self.iterations.open_calls[part] += 1
        way = self.turns.way
        is_plain = way is Way.WAITING or (way is Way.PLAIN and not self._gpus)
        is_first = self._iteration_began is None
        if is_plain and is_typical and not (is_first or self._is_tracing()):
            self.iterations.costs.setdefault(part, Mean()).add(seconds)

    def _record(self, optimizer: Optimizer, call: Call) -> None:
        member, now, calls = self._member(optimizer), self._strand.clock, self._strand.calls
        row = member.row
        member.steps += 1
        row.steps.add(call.seconds)
        self._count(row, call.seconds, is_typical=row.steps.count > 1)
        if row.steps.count == 1:
            self.rows.append(row)
            row.first_step_seconds = call.seconds
        if member.steps > 1:
            row.recompiles += call.compilations
            if not (self._is_tracing() or self.turns.is_building):
                row.intervals.add(now - member.last_step_ended)
        member.last_step_ended = now
        # Rarely, yet soon after groups or state grow.
        if member.is_first and member.steps.bit_count() == 1:
            self._describe(optimizer, row)
        row.not_switched = _why_not_switched(optimizer)
        row.wraps |= call.wraps
        if outer := next((c for c in reversed(calls) if c.optimizer is not None), None):
            outer.wraps.add(row.name)
        elif self._leads(optimizer):
            self._end_iteration(optimizer, now)
        else:
            self._have_stepped.add(id(optimizer))
        if self._trace:
            self._trace.after_step(member.steps)
        self.stopping |= member.steps == self._limit

    def _describe(self, optimizer: Optimizer, row: Row) -> None:
        before = row.state_bytes
        row.note_sizes(optimizer)
        if row.state_bytes == before or not self.turns.is_comparing:
            return
        switch = switches.get(id(optimizer))
        with suppress(TypeError, ValueError, KeyError):  # ours would refuse it
            ours: Optimizer = optimizer
            if switch is not None and switch.refusal is None:
                torchs = stock_class(type(optimizer))
                ours = switch.delegate or make_delegate(optimizer, torchs, {"compile": False})
            if isinstance(ours, RuleOptimizer):
                row.narrower_state_bytes = narrower_state_bytes(optimizer, ours)

    def _leads(self, optimizer: Optimizer) -> bool:
        leader = self._leader()
        return leader is None or leader is optimizer or id(optimizer) in self._have_stepped

    def _end_iteration(self, leader: Optimizer, now: float) -> None:
        began, self._iteration_began = self._iteration_began, now
        self._leader, strand = weakref.ref(leader), self._strand
        before, strand.operations = strand.operations, private.autograd_operations()
        if not self._is_tracing():
            if began is not None:
                self.iterations.close(now - began, self.turns, strand.operations - before)
            self.turns.end_iteration(now - (began or 0.0))
        self.iterations.open_calls.clear()
        self._have_stepped.clear()
        if self.turns.is_comparing:
            status.is_resting = self.turns.way is not Way.SWITCHED

    def _is_tracing(self) -> bool:
        return self._trace is not None and self._trace.active

    def _stop_if_due(self) -> None:
        if self.stopping and not self._strand.calls:
            raise StopProfiling

    @contextmanager
    def _paused(self, waits: bool = False) -> Iterator[list[Call]]:
        """Charge this thread's innermost call, and yield its calls while the clock stands still."""
        if waits or self.turns.way is Way.WAITING:
            for device in [*self._gpus]:
                synchronize(device)
        with self._lock:
            paused_at, strand = time.perf_counter(), self._strand
            clock, calls = paused_at - self._began - self._own_seconds, strand.calls
            # A step that raised never reached its post hook.
            while calls and calls[-1].frame and calls[-1].frame not in _stack():
                calls.pop()
            if calls:
                calls[-1].seconds += clock - strand.clock
                calls[-1].compilations += dynamo_compile_count() - strand.compilations
            strand.clock = clock
            try:
                yield calls
            finally:
                strand.compilations = dynamo_compile_count()
                self.leave_out(time.perf_counter() - paused_at)


def _stack() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))


def _hooks_caller() -> FrameType | None:
    return next(filter(private.calls_step_hooks, _stack()), None)


def _why_not_switched(optimizer: Optimizer) -> str | None:
    if isinstance(optimizer, BaseOptimizer):
        return "it is one of ours already"
    if (switch := switches.get(id(optimizer))) is None:
        return "there is no equivalent"
    if not (switch.steps or switch.refusal):
        return "it never calls torch's step"
    return switch.refusal
