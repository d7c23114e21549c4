"""Times every optimizer's steps through torch's global step hooks."""

import functools
import sys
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
from compiled_optim.profiler.record import Record, Sample, public_name
from compiled_optim.profiler.sites import Site
from compiled_optim.profiler.snapshot import take_snapshot
from compiled_optim.profiler.trace import Trace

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


class Recorder:
    def __init__(
        self, sites: Mapping[Optimizer, Site], limit: int | None, trace: Trace | None
    ) -> None:
        self.records: list[Record] = []
        self.stopping = False
        self._sites, self._limit, self._trace = sites, limit, trace
        self._by_optimizer: WeakKeyDictionary[Optimizer, Record] = WeakKeyDictionary()
        self._calls: list[Call] = []
        self._devices: set[torch.device] = set()
        self._clock = 0.0  # stands still during the profiler's own work
        self._resume()

    @contextmanager
    def attached(self) -> Iterator[None]:
        with (
            register_optimizer_step_pre_hook(self._before_step),
            register_optimizer_step_post_hook(self._after_step),
        ):
            yield

    @untraced
    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        if _capturing():
            return None
        self._devices.update(p.device for g in optimizer.param_groups for p in g["params"][:1])
        frame = self._pause()
        self._stop_if_due()
        if callable(kwargs.get("closure")):
            kwargs = {**kwargs, "closure": self._excluded(kwargs["closure"])}
        elif len(args) > 1 and callable(args[1]):
            args = (args[0], self._excluded(args[1]), *args[2:])
        # A subclass that calls `super().step()` passes through the hooks twice.
        if not self._calls or self._calls[-1].optimizer is not optimizer:
            self._calls.append(Call(optimizer, frame))
        self._resume()
        return args, kwargs

    @untraced
    def _after_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if _capturing():
            return
        frame = self._pause()
        if self._calls and self._calls[-1].frame is frame:
            self._record(optimizer, self._calls.pop())
        self._stop_if_due()
        self._resume()

    def _excluded(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        """A closure is the forward and backward pass, which is no part of the step's time."""

        @untraced
        def switch(entering: bool) -> None:
            self._pause()
            if entering:
                self._calls.append(Call())
            else:
                self._calls.pop()
            self._resume()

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
            record = Record(type(optimizer), self._sites.get(optimizer), take_snapshot(optimizer))
            self._by_optimizer[optimizer] = record
            self.records.append(record)
        traced = self._trace is not None and self._trace.active
        interval, record.last_step_ended = self._clock - record.last_step_ended, self._clock
        record.samples.append(Sample(call.seconds, interval, call.compilations, traced))
        steps = len(record.samples)
        if steps > 1 and steps.bit_count() == 1:  # rarely, yet soon after groups or state grow
            record.snapshot = take_snapshot(optimizer)
        record.wraps |= call.wraps
        if self._calls:
            self._calls[-1].wraps.add(public_name(record.cls))
        if self._trace:
            self._trace.after_step(steps)
        self.stopping |= steps == self._limit

    def _stop_if_due(self) -> None:
        if self.stopping and not self._calls:
            raise StopProfiling

    def _pause(self) -> FrameType | None:
        """Charge the innermost call for the time since `_resume`, and find the step's frame."""
        for device in self._devices:
            synchronize(device)
        elapsed = time.perf_counter() - self._resumed_at
        self._clock += elapsed
        stack = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
        # A step that raised never reached its post hook.
        while self._calls and self._calls[-1].frame and self._calls[-1].frame not in stack:
            self._calls.pop()
        if self._calls:
            self._calls[-1].seconds += elapsed
            self._calls[-1].compilations += dynamo_compile_count() - self._compiled_before
        return next((frame for frame in stack if frame.f_code.co_qualname == HOOK_CALLER), None)

    def _resume(self) -> None:
        self._compiled_before = dynamo_compile_count()
        self._resumed_at = time.perf_counter()


def _capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
