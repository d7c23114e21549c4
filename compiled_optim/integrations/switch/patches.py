"""Replaces a function of torch's until the switch is turned off."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any


def patch(owner: Any, name: str, replacement: Callable[..., Any], undo: ExitStack) -> None:
    """Set the attribute `name` of `owner` to `replacement`, until `undo` is closed.

    If somebody else has patched it again by then, their patch still calls ours, so both stay.
    The replacement must therefore do no harm after its time.
    """
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(replacement))

    def restore() -> None:
        if getattr(owner, name) is replacement:
            setattr(owner, name, original)

    undo.callback(restore)
