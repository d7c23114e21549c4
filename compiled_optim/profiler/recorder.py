"""Times every optimizer's steps through torch's global step hooks."""

import functools
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from compiled_optim._torch.private import dynamo_compile_count, untraced
from compiled_optim.bench.timing import synchronize
from compiled_optim.profiler.equivalents import find_equivalent, is_namesake
from compiled_optim.profiler.namesakes import Origin
from compiled_optim.profiler.places import Place
from compiled_optim.profiler.record import Record, Sample
from compiled_optim.profiler.snapshot import take_snapshot
from compiled_optim.profiler.trace import Trace
from compiled_optim.switch.notices import public_name

HOOK_CALLER = Optimizer.profile_hook_step(print).__code__.co_qualname


class StopProfiling(BaseException):
    """Ends the profiled code, past any `except Exception` of its own."""


@dataclass
class Call:
    """A step in progress, or with no optimizer a closure. Nested calls are not charged to it."""

    optimizer: Optimizer | None = None
    frame: FrameType | None = None
    seconds: float = 0.0
    compilations: int = 0
    wraps: set[str] = field(default_factory=set)


class Strand(threading.local):
    """What one thread is in the middle of, and where the clock and Dynamo's count then stood."""

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.clock = 0.0
        self.compilations = 0


class Recorder:
    def __init__(
        self, places: Mapping[Optimizer, Place], limit: int | None, trace: Trace | None
    ) -> None:
        self.records: list[Record] = []
        self.stopping = False
        self._places, self._limit, self._trace = places, limit, trace
        self._by_optimizer: WeakKeyDictionary[Optimizer, Record] = WeakKeyDictionary()
        self._origins: WeakKeyDictionary[Optimizer, Origin | None] = WeakKeyDictionary()
        self._strand = Strand()
        self._lock = threading.RLock()
        self._process = os.getpid()
        self._devices: set[torch.device] = set()
        # The profiler's own work, during which its clock stands still.
        self._own_seconds = 0.0
        dynamo_compile_count()  # its first call imports Dynamo
        self._began = time.perf_counter()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._began - self._own_seconds

    @contextmanager
    def attached(self) -> Iterator[None]:
        report_error = threading.excepthook

        def unless_stopped(args: Any) -> None:
            if args.exc_type is not StopProfiling:
                report_error(args)

        threading.excepthook = unless_stopped
        try:
            with (
                register_optimizer_step_pre_hook(self._before_step),
                register_optimizer_step_post_hook(self._after_step),
            ):
                yield
        finally:
            if threading.excepthook is unless_stopped:
                threading.excepthook = report_error

    def _is_blind(self) -> bool:
        """A forked child reports to nobody, and a step that is being captured does not run."""
        if os.getpid() != self._process:
            return True
        return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()

    @untraced
    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        if self._is_blind():
            return None
        self._devices.update([p.device for g in optimizer.param_groups for p in g["params"][:1]])
        with self._paused() as (calls, frame):
            self._stop_if_due()
            if optimizer not in self._origins:
                self._origins[optimizer] = Origin.of(optimizer) if is_namesake(optimizer) else None
            if callable(kwargs.get("closure")):
                kwargs = {**kwargs, "closure": self._excluded(kwargs["closure"])}
            elif len(args) > 1 and callable(args[1]):
                args = (args[0], self._excluded(args[1]), *args[2:])
            # A subclass that calls `super().step()` passes through the hooks twice.
            if not calls or calls[-1].optimizer is not optimizer:
                calls.append(Call(optimizer, frame))
        return args, kwargs

    @untraced
    def _after_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if self._is_blind():
            return
        with self._paused() as (calls, frame):
            if calls and calls[-1].frame is frame:
                self._record(optimizer, calls.pop())
            self._stop_if_due()

    def _excluded(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        """A closure is the forward and backward pass, which is no part of the step's time."""

        @untraced
        def switch(entering: bool) -> None:
            with self._paused() as (calls, _):
                if entering:
                    calls.append(Call())
                else:
                    calls.pop()

        @functools.wraps(closure)
        def excluded(*args: Any, **kwargs: Any) -> Any:
            switch(True)
            try:
                return closure(*args, **kwargs)
            finally:
                switch(False)

        return excluded

    def _record(self, optimizer: Optimizer, call: Call) -> None:
        record = self._by_optimizer.get(optimizer)
        if record is None or record.cls is not type(optimizer):  # `convert` changes the class
            place, snapshot = self._places.get(optimizer), take_snapshot(optimizer)
            origin = self._origins.get(optimizer)
            record = Record(type(optimizer), place, snapshot, find_equivalent(optimizer), origin)
            self._by_optimizer[optimizer] = record
        traced = self._trace is not None and self._trace.active
        now, calls = self._strand.clock, self._strand.calls
        interval, record.last_step_ended = now - record.last_step_ended, now
        record.samples.append(Sample(call.seconds, interval, call.compilations, traced))
        steps = len(record.samples)
        if steps == 1:
            self.records.append(record)
        elif steps.bit_count() == 1:  # rarely, yet soon after groups or state grow
            record.snapshot = take_snapshot(optimizer)
        record.wraps |= call.wraps
        if calls:
            calls[-1].wraps.add(public_name(record.cls))
        if self._trace:
            self._trace.after_step(steps)
        self.stopping |= steps == self._limit

    def _stop_if_due(self) -> None:
        if self.stopping and not self._strand.calls:
            raise StopProfiling

    @contextmanager
    def _paused(self) -> Iterator[tuple[list[Call], FrameType | None]]:
        """Charge this thread's innermost call, then yield its calls and the step's frame."""
        for device in [*self._devices]:
            synchronize(device)
        with self._lock:
            paused_at, strand = time.perf_counter(), self._strand
            clock, calls = paused_at - self._own_seconds, strand.calls
            stack = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
            # A step that raised never reached its post hook.
            while calls and calls[-1].frame and calls[-1].frame not in stack:
                calls.pop()
            if calls:
                calls[-1].seconds += clock - strand.clock
                calls[-1].compilations += dynamo_compile_count() - strand.compilations
            strand.clock = clock
            try:
                yield calls, next((f for f in stack if f.f_code.co_qualname == HOOK_CALLER), None)
            finally:
                strand.compilations = dynamo_compile_count()
                self._own_seconds += time.perf_counter() - paused_at
