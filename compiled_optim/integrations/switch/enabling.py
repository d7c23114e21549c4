"""Turns the switch on and off.

The modules that need torch are imported only when they are first used. Under `compiled-optim run`,
`enable` is called while torch itself is still being imported.
"""

from contextlib import ExitStack
from importlib import import_module
from typing import Any, Literal

from . import environment, notices, payback, status
from .options import checked_options
from .patches import patch

# The requests that also hold in child processes, and the environment from before the first request.
_inherited_requests: set[object] = set()
_original_variables: dict[str, str | None] = {}
# Removes our patches when the last request ends.
_undo_patches = ExitStack()


def enable(
    *,
    state_bits: int | None = None,
    precision: str | None = None,
    background: bool = False,
    compile: bool | Literal["background"] | None = None,
) -> ExitStack:
    """Give our step to every optimizer of torch.optim that is built from now on, by any code.

    The optimizer stays torch's object, with torch's class, groups and checkpoints. Only its step
    is replaced, along with `clip_grad_norm_`, `GradScaler.unscale_` and `zero_grad`. torch keeps
    the steps that we cannot take: those of LBFGS, those with `differentiable=True`, those that the
    script compiles or captures, and those on tensors that we refuse. For each class of optimizer,
    one line on standard error says whether it was switched.

    The call holds in all threads, and in the Python processes that this one starts. Used as a
    context manager, it ends with the block, but an optimizer that was built in the block keeps our
    step. A later call adds to the options of an earlier one, and to those of `compiled-optim run`.

    Args:
        state_bits: Keep each element of state in 32, 16 or 8 bits. None follows the weight.
        precision: How bf16 and fp16 weights are kept: "stochastic", which None means too,
            "master", "master24" or "native".
        background: Step eagerly until the kernels are built. Short for `compile="background"`.
        compile: Whether and when steps compile, as for every optimizer.

    Example:
        >>> import torch
        >>> import compiled_optim
        >>> model = torch.nn.Linear(4, 2)
        >>> with compiled_optim.enable(compile=False):
        ...     optimizer = torch.optim.AdamW(model.parameters())
        >>> model(torch.ones(4)).sum().backward()
        >>> optimizer.step()
        >>> type(optimizer) is torch.optim.AdamW
        True
        >>> "AdamW runs eagerly" in optimizer.explain()  # only a switched optimizer has this
        True
    """
    options = checked_options(
        background, state_bits=state_bits, precision=precision, compile=compile
    )
    return turn_on(options, is_inherited=True)


def turn_on(options: dict[str, Any], is_inherited: bool = False) -> ExitStack:
    """Turn the switch on until the returned request is closed.

    With `is_inherited`, it is also on in the processes that this one starts.
    """
    # Under `compiled-optim run`, this import makes the command's own call, which must come first.
    optim = import_module("torch.optim")
    if not status.has_requests():
        _start(optim.Optimizer)
    request = ExitStack()
    status.add_request(request, options)
    if is_inherited:
        _inherited_requests.add(request)
        _update_environment()
    request.callback(_withdraw, request)
    return request


def _start(optimizer_class: type) -> None:
    from . import functions

    notices.forget()
    payback.forget_debts()
    _original_variables.update(environment.current_variables())
    _adopt_optimizers_after(optimizer_class, "__init__", is_copy=False)
    _adopt_optimizers_after(optimizer_class, "__setstate__", is_copy=True)
    functions.install(_undo_patches)


def _withdraw(request: object) -> None:
    status.remove_request(request)
    if request in _inherited_requests:
        _inherited_requests.remove(request)
        _update_environment()
    if not status.has_requests():
        _undo_patches.close()
        payback.drop_spares()


def _update_environment() -> None:
    if _inherited_requests:
        environment.set_variables(environment.enabling_variables(status.options_in_force()))
    else:
        environment.set_variables(_original_variables)


def _adopt_optimizers_after(cls: type, method_name: str, is_copy: bool) -> None:
    """Patch a method that sets optimizers up, so that it switches each new one."""
    original = getattr(cls, method_name)

    def method(self: Any, /, *args: Any, **kwargs: Any) -> None:
        # `load_state_dict` calls `__setstate__` too.
        is_new = "param_groups" not in vars(self)
        original(self, *args, **kwargs)
        if is_new and status.is_on():
            from .methods import adopt

            adopt(self, status.options_in_force(), is_copy)

    patch(cls, method_name, method, _undo_patches)
