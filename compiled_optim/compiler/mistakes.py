"""Errors that point at the line of a rule that caused them."""

import linecache
import traceback
from pathlib import Path

import torch

_PACKAGE = Path(__file__).parents[1]
_MACHINERY = (_PACKAGE / "compiler", _PACKAGE / "rules/step.py", Path(torch.__file__).parent)

Line = tuple[str, int]


def current_line() -> Line:
    """The innermost line that is running in a rule."""
    machinery = tuple(str(path) for path in _MACHINERY)
    return next(
        (frame.f_code.co_filename, number)
        for frame, number in traceback.walk_stack(None)
        if not frame.f_code.co_filename.startswith(machinery)
    )


def at(message: str, line: Line | None = None) -> str:
    """The message, followed by a line of the rule as a traceback would show it."""
    file, number = line or current_line()
    text = linecache.getline(file, number).strip()
    return f'{message}\n  File "{file}", line {number}\n    {text}'
