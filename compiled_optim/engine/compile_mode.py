"""Resolves the `compile` keyword, and compiles a plan's kernels before anything is written."""

import os
import warnings
from collections.abc import Collection

import torch

from . import private
from .kernels import get_kernel
from .program import Program

_warned: set[str] = set()


def resolve(compile: bool | None) -> bool | None:
    """True and False are firm; None compiles if it can."""
    if compile is not None:
        if not isinstance(compile, bool):
            raise TypeError(f"compile must be True, False or None, not {compile!r}")
        return compile
    text = os.environ.get("COMPILED_OPTIM_COMPILE", "").strip()
    if text not in ("", "0", "1"):
        raise ValueError(f"COMPILED_OPTIM_COMPILE must be 0 or 1, not {text!r}")
    return text == "1" if text else None


def compile_all(programs: Collection[tuple[Program, torch.device]], required: bool) -> str | None:
    """Compile every kernel. If that fails and is not required, warn and return the cause."""
    failure = None
    cause = next(filter(None, map(private.compiler_problem, {d for _, d in programs})), None)
    if cause is None:
        try:
            for program, device in programs:
                for stage in program.stages:
                    get_kernel(stage.source, device, compiled=True)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            failure, cause = error, f"{type(error).__name__}: {str(error).strip()[:600]}"
    if cause is not None and required:
        message = f"compiled_optim cannot compile: {cause}. With compile=False it runs eagerly."
        raise RuntimeError(message) from failure
    if cause is not None and cause not in _warned:
        _warned.add(cause)
        warnings.warn(f"compiled_optim runs eagerly, as it cannot compile: {cause}", stacklevel=2)
    return cause
