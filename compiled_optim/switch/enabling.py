"""Watches the constructors of torch.optim."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from importlib import import_module
from typing import Any, Literal

from . import notices
from .options import keywords, variables

# The options of each call of `enable` that is in force, oldest first.
_requests: dict[object, dict[str, Any]] = {}
_undo = ExitStack()
_is_paused = ContextVar("is_paused", default=False)


def enable(
    *,
    state_bits: int | None = None,
    precision: str | None = None,
    background: bool = False,
    compile: bool | Literal["background"] | None = None,
) -> ExitStack:
    """From now on, `convert` each optimizer of torch.optim as it is built, by whatever code.

    It keeps its hyper-parameters, and its `state_dict()` loads into torch's class. What we cannot
    take stays torch's: a subclass, LBFGS, `differentiable=True`, a step inside `torch.compile`, or
    tensors that we refuse. One line on standard error for each class says which it was.

        compiled_optim.enable(state_bits=8)

    It holds in all threads, and in the Python processes that this one starts. As a context manager
    it ends with the block; what was switched by then stays ours. A later call adds to the options
    of an earlier one, and to those of `compiled-optim run`.

    Args:
        state_bits: Keep each element of state in 32, 16 or 8 bits. None follows the weight.
        precision: How bf16 and fp16 weights are kept: "stochastic", which None means too,
            "master", "master24" or "native".
        background: Step eagerly until the kernels are built. Short for `compile="background"`.
        compile: Whether and when steps compile, as for every optimizer.
    """
    options = keywords(background, state_bits=state_bits, precision=precision, compile=compile)
    # Under `compiled-optim run`, this import is what makes the command's own call.
    optim = import_module("torch.optim")
    if not _requests:
        notices.forget()
        for name in variables({}):
            _undo.callback(_restore_variable, name, os.environ.get(name))
        _watch(optim.Optimizer, [*vars(optim).values()])
    request = ExitStack()
    _requests[request] = options
    os.environ.update(variables(_options()))
    request.callback(_withdraw, request)
    return request


@contextmanager
def paused() -> Iterator[None]:
    """Leave alone what this thread builds in the block."""
    token = _is_paused.set(True)
    try:
        yield
    finally:
        _is_paused.reset(token)


def _options() -> dict[str, Any]:
    return {name: value for options in _requests.values() for name, value in options.items()}


def _is_on() -> bool:
    return bool(_requests) and not _is_paused.get()


def _withdraw(request: object) -> None:
    del _requests[request]
    if _requests:
        os.environ.update(variables(_options()))
    else:
        _undo.close()


def _restore_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _watch(base: type, members: list[Any]) -> None:
    """Methods are patched, not names, since a class may have been imported already."""
    stock = [cls for cls in members if isinstance(cls, type) and issubclass(cls, base)]
    stock.remove(base)

    def explain(optimizer: Any) -> None:
        cls = type(optimizer)
        is_ours = any(c.__module__.startswith("compiled_optim.") for c in cls.__mro__)
        if not (is_ours or cls in stock or cls is base):
            parent = next((c for c in cls.__mro__ if c in stock), None)
            kind = (
                f"a subclass of {notices.public_name(parent)}"
                if parent
                else "no class of torch.optim"
            )
            notices.stays(cls, f"it is {kind}")

    _follow(base, "__init__", explain)
    for cls in stock:
        for method in ("__init__", "__setstate__"):  # the second is for copies and pickles
            _follow(cls, method, functools.partial(_switch, cls))


def _switch(cls: type[Any], optimizer: Any) -> None:
    if type(optimizer) is cls:
        from .switched import switch

        switch(optimizer, _options())


def _follow(cls: type, name: str, then: Callable[[Any], None]) -> None:
    """Call `then` with each new optimizer that the method `name` has set up."""
    original, is_own = getattr(cls, name), name in vars(cls)

    @functools.wraps(original)
    def method(self: Any, /, *args: Any, **kwargs: Any) -> None:
        is_new = "param_groups" not in vars(self)
        original(self, *args, **kwargs)
        if is_new and _is_on():
            then(self)

    def restore() -> None:
        # Under somebody else's patch, ours has to stay. It does nothing from now on.
        if vars(cls).get(name) is method:
            setattr(cls, name, original) if is_own else delattr(cls, name)

    setattr(cls, name, method)
    _undo.callback(restore)
