"""Finds the call that builds each optimizer."""

import ast
import functools
import inspect
import linecache
import re
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, Literal
from weakref import WeakKeyDictionary

from torch.optim import Optimizer

# What the user's call is: the class by its name, the class found some other way (`getattr`, a
# partial), the `train()` of a Hugging Face Trainer, or anything else that builds an optimizer.
Kind = Literal["named", "computed", "trainer", "indirect"]
_UNKNOWN = object()


@dataclass(frozen=True)
class Site:
    path: str
    number: int
    source: str
    call: ast.Call | None
    kind: Kind
    # The library's function that called the constructor, if one did.
    builder: str | None
    # Every class that this call has built: an edit to it has to suit them all.
    classes: set[type]

    @property
    def location(self) -> str:
        return f"{self.path}:{self.number}"

    @property
    def line(self) -> str:
        return "".join(self.source.split("\n")[self.number - 1 : self.number]).strip()


@contextmanager
def construction_sites() -> Iterator[Mapping[Optimizer, Site]]:
    """Maps each optimizer built inside the block to the nearest call in the user's own code."""
    sites: WeakKeyDictionary[Optimizer, Site] = WeakKeyDictionary()
    classes: defaultdict[object, set[type]] = defaultdict(set)
    original = Optimizer.__init__

    @functools.wraps(original)
    def remember(self: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        callers = [f for f in _frames_from(sys._getframe(1)) if not _constructs(f, self)]
        if user := next(filter(is_users, callers), None):
            built = classes[user.f_code, user.f_lasti]
            built.add(type(self))
            sites[self] = _site(type(self), user, callers[0], built)

    Optimizer.__init__ = remember  # type: ignore[method-assign]
    try:
        yield sites
    finally:
        Optimizer.__init__ = original  # type: ignore[method-assign]


def is_users(frame: FrameType) -> bool:
    """Whether the frame runs neither an installed package nor the standard library."""
    if _module(frame).partition(".")[0] == "compiled_optim":
        return False
    file = Path(frame.f_code.co_filename)
    is_installed = {"site-packages", "dist-packages"} & set(file.parts)
    is_standard = file.is_relative_to(Path(ast.__file__).parent) or file.name.startswith("<frozen")
    return not (is_installed or is_standard)


@functools.lru_cache(maxsize=8)
def parse(source: str) -> ast.Module | None:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):
        return None


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _frames_from(innermost: FrameType) -> Iterator[FrameType]:
    frames = (frame for frame, _ in traceback.walk_stack(innermost))
    return takewhile(lambda frame: not _module(frame).startswith("compiled_optim.cli"), frames)


def _constructs(frame: FrameType, optimizer: Optimizer) -> bool:
    # Reading `f_locals` pins a frame's values, so only constructors are asked.
    return frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is optimizer


def _site(cls: type, user: FrameType, caller: FrameType, classes: set[type]) -> Site:
    path = user.f_code.co_filename
    linecache.checkcache(path)
    source = "".join(linecache.getlines(path, user.f_globals))
    call = _running_call(user, source)
    kind: Kind = "indirect"
    if call and caller is user:
        kind = _kind_of_call(call, user, cls)
    elif call and _is_plain_trainer(caller):
        kind = "trainer"
    builder = None if caller is user else f"{_module(caller)}.{caller.f_code.co_qualname}"
    return Site(path, user.f_lineno, source, call, kind, builder, classes)


def _running_call(frame: FrameType, source: str) -> ast.Call | None:
    _, line, _, column = next(islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    tree = parse(source)
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call)) if tree else ()
    # Calls may start together, but no two end together.
    return next((c for c in calls if (c.end_lineno, c.end_col_offset) == (line, column)), None)


def _kind_of_call(call: ast.Call, frame: FrameType, cls: type) -> Kind:
    callee = _global_value(call.func, frame)
    if callee is cls:
        return "named"
    # These also construct with no frame in between, but take other arguments.
    relays = any(word in ("map", "methodcaller") for word in re.findall(r"\w+", ast.unparse(call)))
    could_be_class = callee is _UNKNOWN or isinstance(callee, functools.partial)
    return "computed" if could_be_class and not relays else "indirect"


def _global_value(node: ast.expr, frame: FrameType) -> object:
    """What a dotted name stands for, found without running any of the user's code."""
    code = frame.f_code
    local_names = code.co_varnames + code.co_cellvars + code.co_freevars
    if isinstance(node, ast.Name) and node.id not in local_names:
        return frame.f_globals.get(node.id, frame.f_builtins.get(node.id, _UNKNOWN))
    if isinstance(node, ast.Attribute):
        owner = _global_value(node.value, frame)
        if isinstance(owner, ModuleType):
            return inspect.getattr_static(owner, node.attr, _UNKNOWN)
    return _UNKNOWN


def _is_plain_trainer(frame: FrameType) -> bool:
    """Whether this is a Trainer that would keep an optimizer made before `train()`."""
    if (_module(frame), frame.f_code.co_name) != ("transformers.trainer", "create_optimizer"):
        return False
    trainer = frame.f_locals.get("self")
    late = ("model_init", "is_fsdp_enabled", "is_fsdp_xla_enabled", "is_deepspeed_enabled")
    return not any(getattr(trainer, name, None) for name in late)
