"""Turns the switch on and off. While it is on, each new optimizer is noted."""

import functools
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, Literal

from . import notices
from .options import keywords, variables

# The options of each call of `enable` that is in force, oldest first.
_requests: dict[object, dict[str, Any]] = {}
_inherited: set[object] = set()
_variables_before: dict[str, str | None] = {}
_undo = ExitStack()
_is_paused = ContextVar("is_paused", default=False)


@dataclass
class Status:
    # While `profile` times the script without the switch, torch does all the work, in all threads.
    is_resting: bool = False
    # `profile` takes the steps of switched optimizers through this.
    trial: Callable[..., Any] | None = None
    # By kind, the optimizers that have our step and have not yet repaid its building.
    unrepaid: Counter[object] = field(default_factory=Counter)
    # By kind, what stepped for the last of many short-lived optimizers.
    spares: dict[object, Any] = field(default_factory=dict)


status = Status()


def enable(
    *,
    state_bits: int | None = None,
    precision: str | None = None,
    background: bool = False,
    compile: bool | Literal["background"] | None = None,
) -> ExitStack:
    """From now on, do the work of each optimizer of torch.optim that is built, by whatever code.

    The optimizer stays torch's object, with torch's class, groups and checkpoints. Only its step
    is ours, and so are `clip_grad_norm_`, `GradScaler.unscale_` and `zero_grad`. What we cannot
    take is left to torch: LBFGS, `differentiable=True`, a step that the script compiles or
    captures, or tensors that we refuse. One line on standard error for each class says which.

        compiled_optim.enable(state_bits=8)

    It holds in all threads, and in the Python processes that this one starts. As a context manager
    it ends with the block; an optimizer that was built in it keeps our step. A later call adds to
    the options of an earlier one, and to those of `compiled-optim run`.

    Args:
        state_bits: Keep each element of state in 32, 16 or 8 bits. None follows the weight.
        precision: How bf16 and fp16 weights are kept: "stochastic", which None means too,
            "master", "master24" or "native".
        background: Step eagerly until the kernels are built. Short for `compile="background"`.
        compile: Whether and when steps compile, as for every optimizer.
    """
    options = keywords(background, state_bits=state_bits, precision=precision, compile=compile)
    return turned_on(options, is_inherited=True)


def turned_on(options: dict[str, Any], is_inherited: bool = False) -> ExitStack:
    """`is_inherited` says that it also holds in the processes that this one starts."""
    # Under `compiled-optim run`, this import is what makes the command's own call.
    optim = import_module("torch.optim")
    if not _requests:
        notices.forget()
        status.unrepaid.clear()
        _variables_before.update({name: os.environ.get(name) for name in variables({})})
        for method in ("__init__", "__setstate__"):  # the second is for copies and pickles
            _follow(optim.Optimizer, method)
        import_module(f"{__package__}.functions").install(_undo)
    request = ExitStack()
    _requests[request] = options
    if is_inherited:
        _inherited.add(request)
        os.environ.update(variables(options_in_force()))
    request.callback(_withdraw, request)
    return request


@contextmanager
def paused() -> Iterator[None]:
    """Leave to torch what this thread builds, clips, unscales or zeroes in the block."""
    token = _is_paused.set(True)
    try:
        yield
    finally:
        _is_paused.reset(token)


def options_in_force() -> dict[str, Any]:
    return {name: value for options in _requests.values() for name, value in options.items()}


def is_on() -> bool:
    return bool(_requests) and not _is_paused.get()


def _withdraw(request: object) -> None:
    del _requests[request]
    if request in _inherited:
        _inherited.remove(request)
        _set_variables(variables(options_in_force()) if _inherited else _variables_before)
    if not _requests:
        _undo.close()
        status.spares.clear()


def _set_variables(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _follow(cls: type, name: str) -> None:
    """Note each new optimizer that the method `name` has set up."""
    original = getattr(cls, name)

    @functools.wraps(original)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> None:
        is_new = "param_groups" not in vars(self)
        original(self, *args, **kwargs)
        if is_new and is_on():
            from .methods import adopt

            adopt(self, options_in_force(), is_copy=name == "__setstate__")

    def restore() -> None:
        # Under somebody else's patch, ours has to stay. It does nothing from now on.
        if vars(cls).get(name) is method:
            setattr(cls, name, original)

    setattr(cls, name, method)
    _undo.callback(restore)
