"""Gives each frame that runs during a call a shadow, whoever's code it is."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

from compiled_optim._torch import modes
from compiled_optim.graphs.frames import Role, role_of

from . import calls
from .closures import Cells
from .objects import UNKNOWN, Objects
from .shadow import Shadow

R = TypeVar("R")


class Tracer:
    def __init__(self, objects: Objects, on_engine: Callable[[], None]) -> None:
        self._objects, self._on_engine = objects, on_engine
        self._shadows: dict[FrameType, Shadow] = {}
        # The frames whose result their caller's shadow waits for.
        self._awaited: set[FrameType] = set()
        # The frame inside which nothing is traced, if one is running.
        self._pause: FrameType | None = None
        # The cells of the frames that have made new functions, by the id of those functions' code.
        self._handed_down: dict[int, Cells] = {}
        self.has_met_compiled_code = False

    def run(self, function: Callable[..., R], /, *args: Any, **kwargs: Any) -> R:
        """A debugger or a coverage tool misses this one call."""
        with modes.without_function_modes():
            calls.call(self._objects, self._objects.name(function, "self"), [*args], [kwargs])
        tracer, profiler = sys.gettrace(), sys.getprofile()
        # Python 3.12 reports instructions only if some frame has asked for them beforehand.
        sys._getframe().f_trace_opcodes = True
        # cProfile's own kind of callback could not be put back.
        if can_profile := profiler is None or callable(profiler):
            sys.setprofile(self._on_native_call)
        sys.settrace(self._on_call)
        try:
            return function(*args, **kwargs)
        finally:
            sys.settrace(tracer)
            if can_profile:
                sys.setprofile(profiler)
            self._shadows.clear()
            self._handed_down.clear()

    def _on_call(self, frame: FrameType, *_: Any) -> Any:
        if self._pause is not None:
            return None
        role, caller = role_of(frame.f_code), self._shadows.get(frame.f_back)  # type: ignore[arg-type]
        if caller is not None:
            caller.unplaced = None
        frame.f_trace_lines = False
        if role in (Role.ENGINE, Role.IGNORED):
            self._pause = frame
            if role is Role.ENGINE:
                self._on_engine()
            return self._on_paused
        code = frame.f_code
        if is_awaited := caller is not None and caller.awaited is code:
            self._awaited.add(frame)
        if role is Role.PASSAGE:
            self.has_met_compiled_code |= modes.is_compiled_call(frame)
            return self._on_event if is_awaited else None
        if not is_awaited and code.co_argcount and code.co_name.startswith("__"):
            # Python has looked an operator up, with no instruction for that.
            self._objects.inherited(type(frame.f_locals.get(code.co_varnames[0])), code.co_name)
        self._shadows[frame] = Shadow(self._objects, frame, self._handed_down.get(id(code)))
        frame.f_trace = self._on_event
        frame.f_trace_opcodes = True
        return self._on_event

    def _on_event(self, frame: FrameType, event: str, value: Any) -> Any:
        if event == "return":
            self._shadows.pop(frame, None)
            if frame in self._awaited:
                self._awaited.remove(frame)
                if frame.f_code.co_name == "__init__":  # the caller gets the object
                    value = frame.f_locals.get(frame.f_code.co_varnames[0], UNKNOWN)
                self._shadows[frame.f_back].receive(value)  # type: ignore[index]
        elif (shadow := self._shadows.get(frame)) is None:
            pass
        elif event == "opcode":
            with modes.without_function_modes():
                shadow.step(frame)
                while shadow.made:
                    self._handed_down[id(shadow.made.pop())] = shadow.cells(frame)
        elif event == "exception":
            shadow.unwind()
        return self._on_event

    def _on_paused(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "return" and frame is self._pause:
            self._pause = None
        return self._on_paused

    def _on_native_call(self, frame: FrameType, event: str, callee: Any) -> None:
        """This shows the callee, and so a method's object, where the shadow did not know it."""
        shadow = self._shadows.get(frame) if event == "c_call" else None
        if shadow is not None and (args := shadow.unplaced) is not None:
            shadow.unplaced = None
            with modes.without_function_modes():
                calls.call(self._objects, callee, args, [])
