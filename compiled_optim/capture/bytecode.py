"""Finds in a function's code what it may read: paths such as `args.loss["entropy"]`."""

import dis
import functools
import inspect
import os
import site
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any, Literal, NamedTuple

import torch

# An attribute's name, or in a tuple an item's key.
Hop = str | tuple[Any]

_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *site.getsitepackages(),
    site.getusersitepackages(),
    str(Path(torch.__file__).parent),
    str(Path(__file__).parents[1]) + os.sep,
    "<frozen",
)
_ATTRIBUTE, _CONSTANT = ("LOAD_ATTR", "LOAD_METHOD"), ("LOAD_CONST", "LOAD_SMALL_INT")


class Access(NamedTuple):
    scope: Literal["global", "local"]
    name: str
    hops: tuple[Hop, ...]
    # Whether the code assigns to the place that the hops lead to, instead of reading it.
    is_store: bool


class Mentions(NamedTuple):
    accesses: list[Access]
    # The names that it may look up on objects that no access leads to.
    names: set[str]


def is_library(filename: str) -> bool:
    return filename.startswith(_LIBRARIES)


@functools.lru_cache(4096)
def mentions(code: CodeType) -> Mentions:
    """Also those of the lambdas, comprehensions and functions that are defined inside."""
    found = Mentions([], set())
    # `self.count += 1` copies `self` before it looks the attribute up.
    steps = [
        step
        for step in dis.get_instructions(code)
        if step.opname != "EXTENDED_ARG" and (step.opname, step.arg) != ("COPY", 1)
    ]
    at = 0
    while at < len(steps):
        step, at = steps[at], at + 1
        if names := [*_variables_loaded(step)]:
            scope: Any = "global" if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") else "local"
            hops, is_store, at = _hops_from(steps, at)
            found.accesses.extend(Access(scope, name, (), False) for name in names[:-1])
            found.accesses.append(Access(scope, names[-1], hops, is_store))
        elif step.opname in ("STORE_GLOBAL", "STORE_DEREF"):
            scope = "global" if step.opname == "STORE_GLOBAL" else "local"
            found.accesses.append(Access(scope, step.argval, (), True))
        elif step.opname in (*_ATTRIBUTE, "LOAD_SUPER_ATTR"):
            found.names.add(step.argval)
    for constant in code.co_consts:
        if inspect.iscode(constant):
            found.accesses.extend(mentions(constant).accesses)
            found.names.update(mentions(constant).names)
        for text in constant if isinstance(constant, tuple) else [constant]:
            if isinstance(text, str) and text.isidentifier():  # for `getattr`
                found.names.add(text)
    return Mentions([*dict.fromkeys(found.accesses)], found.names)


def _variables_loaded(step: dis.Instruction) -> Iterator[str]:
    if step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF") or "LOAD_FAST" in step.opname:
        # From Python 3.13, one instruction may do the work of two.
        yield from step.argval if isinstance(step.argval, tuple) else [step.argval]


def _hops_from(steps: list[dis.Instruction], at: int) -> tuple[tuple[Hop, ...], bool, int]:
    hops: list[Hop] = []
    # After a jump, as in `(a if flag else b).x`, the object may be another.
    while not (step := steps[at]).is_jump_target:
        after = steps[min(at + 1, len(steps) - 1)]
        has_key = step.opname in _CONSTANT and isinstance(step.argval, str | int)
        if step.opname in _ATTRIBUTE:
            hops.append(step.argval)
            at += 1
        elif has_key and (after.opname == "BINARY_SUBSCR" or after.argrepr == "[]"):
            hops.append((step.argval,))
            at += 2
        elif step.opname == "STORE_ATTR":
            return (*hops, step.argval), True, at
        elif has_key and after.opname == "STORE_SUBSCR":
            return (*hops, (step.argval,)), True, at
        else:
            break
    return tuple(hops), False, at
