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
    lines = ((frame.f_code.co_filename, number) for frame, number in traceback.walk_stack(None))
    return next(line for line in lines if not line[0].startswith(tuple(map(str, _MACHINERY))))


def at(message: str, line: Line | None = None) -> str:
    file, number = line or current_line()
    return (
        f'{message}\n  File "{file}", line {number}\n    {linecache.getline(file, number).strip()}'
    )
