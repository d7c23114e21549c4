"""Gives each frame that runs during a call an interpreter, whoever's code it is."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

from compiled_optim._torch import modes
from compiled_optim.graphs.frames import FrameKind, kind_of

from . import calls
from .closures import Cells
from .interpreter import FrameInterpreter
from .objects import UNKNOWN
from .watcher import Watcher

R = TypeVar("R")


class BytecodeTracer:
    def __init__(self, watcher: Watcher, on_engine: Callable[[], None]) -> None:
        self._watcher = watcher
        self._on_engine = on_engine
        self._interpreters: dict[FrameType, FrameInterpreter] = {}
        # The frames whose result their caller's interpreter waits for.
        self._awaited: set[FrameType] = set()
        # The frame inside which nothing is traced, if one is running.
        self._pause: FrameType | None = None
        # The cells of the frames that have made new functions, by the id of those functions' code.
        self._handed_down: dict[int, Cells] = {}
        self.has_met_compiled_code = False

    def run(self, function: Callable[..., R], /, *args: Any, **kwargs: Any) -> R:
        """Call the function under `sys.settrace`. A debugger or a coverage tool misses it."""
        with modes.without_function_modes():
            calls.call(
                self._watcher, self._watcher.objects.name(function, "self"), list(args), [kwargs]
            )
        tracer = sys.gettrace()
        profiler = sys.getprofile()
        # Python 3.12 reports instructions only if some frame has asked for them beforehand.
        sys._getframe().f_trace_opcodes = True
        # cProfile's own kind of callback could not be put back.
        can_profile = profiler is None or callable(profiler)
        if can_profile:
            sys.setprofile(self._on_native_call)
        sys.settrace(self._on_call)
        try:
            return function(*args, **kwargs)
        finally:
            sys.settrace(tracer)
            if can_profile:
                sys.setprofile(profiler)
            self._interpreters.clear()
            self._handed_down.clear()

    def _on_call(self, frame: FrameType, *_: Any) -> Any:
        if self._pause is not None:
            return None
        kind = kind_of(frame.f_code)
        caller = self._interpreters.get(frame.f_back)  # type: ignore[arg-type]
        if caller is not None:
            caller.pending_arguments = None
        frame.f_trace_lines = False
        if kind in (FrameKind.ENGINE, FrameKind.IGNORED):
            self._pause = frame
            if kind is FrameKind.ENGINE:
                self._on_engine()
            return self._on_paused
        code = frame.f_code
        is_awaited = caller is not None and caller.awaited is code
        if is_awaited:
            self._awaited.add(frame)
        if kind is FrameKind.TRANSPARENT:
            self.has_met_compiled_code |= modes.is_compiled_call(frame)
            return self._on_event if is_awaited else None
        if not is_awaited and code.co_argcount and code.co_name.startswith("__"):
            # Python has looked an operator up, with no instruction for that.
            self._watcher.objects.inherited(
                type(frame.f_locals.get(code.co_varnames[0])), code.co_name
            )
        self._interpreters[frame] = FrameInterpreter(
            self._watcher, frame, self._handed_down.get(id(code))
        )
        frame.f_trace = self._on_event
        frame.f_trace_opcodes = True
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, value: Any) -> Any:
        if event == "return":
            self._interpreters.pop(frame, None)
            if frame in self._awaited:
                self._awaited.remove(frame)
                if frame.f_code.co_name == "__init__":  # the caller gets the object
                    value = frame.f_locals.get(frame.f_code.co_varnames[0], UNKNOWN)
                self._interpreters[frame.f_back].receive(value)  # type: ignore[index]
        elif (interpreter := self._interpreters.get(frame)) is None:
            pass
        elif event == "opcode":
            with modes.without_function_modes():
                interpreter.step(frame)
                while interpreter.made:
                    self._handed_down[id(interpreter.made.pop())] = interpreter.cells(frame)
        elif event == "exception":
            interpreter.unwind()
        return self._on_event

    def _on_paused(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "return" and frame is self._pause:
            self._pause = None
        return self._on_paused

    def _on_native_call(self, frame: FrameType, event: str, callee: Any) -> None:
        """Learn a callee, and so a method's object, that the interpreter did not know."""
        interpreter = self._interpreters.get(frame) if event == "c_call" else None
        if interpreter is not None and (args := interpreter.pending_arguments) is not None:
            interpreter.pending_arguments = None
            with modes.without_function_modes():
                calls.call(self._watcher, callee, args, [])
