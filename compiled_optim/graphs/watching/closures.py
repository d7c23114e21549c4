"""Finds the cells of a running closure, of which a frame shows only the values."""

import gc
import weakref
from collections import defaultdict
from types import CellType, CodeType, FrameType, FunctionType

from .places import FIELD, MISSING

Cells = dict[str, list[CellType]]
CELL_CONTENTS = vars(CellType)["cell_contents"]
# What searches of the heap have found, by the id of the code. A search takes tens of milliseconds.
_found_before: defaultdict[int, weakref.WeakSet[FunctionType]] = defaultdict(weakref.WeakSet)


class Closures:
    def __init__(self) -> None:
        self._functions: defaultdict[int, weakref.WeakSet[FunctionType]] = defaultdict(
            weakref.WeakSet
        )

    def note(self, function: FunctionType) -> None:
        if function.__closure__:
            self._functions[id(function.__code__)].add(function)

    def cells_of(self, frame: FrameType) -> Cells:
        """Several closures may have this code and these values. Then it may be any of them."""
        code = frame.f_code
        functions = _matching(self._functions[id(code)] | _found_before[id(code)], frame)
        if not functions:  # native code has called it, as autograd calls a hook
            _found_before[id(code)].update(_functions_with(code))
            functions = _matching(_found_before[id(code)], frame)
        return {
            name: [(function.__closure__ or ())[index] for function in functions]
            for index, name in enumerate(code.co_freevars)
        }


def _functions_with(code: CodeType) -> list[FunctionType]:
    return [each for each in gc.get_referrers(code) if type(each) is FunctionType]


def _matching(functions: weakref.WeakSet[FunctionType], frame: FrameType) -> list[FunctionType]:
    code = frame.f_code
    values = frame.f_locals
    return [
        function
        for function in functions
        if function.__code__ is code
        and all(
            FIELD.get(cell, CELL_CONTENTS) is values.get(name, MISSING)
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
        )
    ]
