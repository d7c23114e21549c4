"""What `enable` puts behind `clip_grad_norm_`, `GradScaler.unscale_` and `zero_grad`.

This is imported while torch itself still is, so the kernels' modules wait for their first use.
"""

import functools
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from itertools import repeat
from types import ModuleType
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.nn.utils import clip_grad
from torch.optim import Optimizer

from compiled_optim._torch import patching

from .enabling import is_on, options_in_force, status

Function = Callable[..., Any]
PARTS = ("clipping", "unscaling", "zero_grad")


def install(undo: ExitStack) -> None:
    wrappers = dict(zip(PARTS, (_clipping, _unscaling, _zeroing), strict=True))
    wrap_each(lambda part, torchs: wrappers[part](torchs), undo)


def wrap_each(wrap: Callable[[str, Function], Function], undo: ExitStack) -> None:
    """Put `wrap(part, function)` in the place of the function of each of the `PARTS`."""
    places = [
        (_body_of_clipping(), "cell_contents"),
        (GradScaler, patching.UNSCALE_METHOD),
        (Optimizer, "zero_grad"),
    ]
    for part, (owner, name) in zip(PARTS, places, strict=True):
        if owner is not None:
            _replace(owner, name, wrap(part, getattr(owner, name)), undo)


@functools.cache
def _body_of_clipping() -> object:
    return patching.body_cell("clip_grad_norm_", clip_grad.clip_grad_norm_)


def _replace(owner: Any, name: str, ours: Function, undo: ExitStack) -> None:
    torchs = getattr(owner, name)
    setattr(owner, name, functools.wraps(torchs)(ours))

    def restore() -> None:
        # Under somebody else's patch, ours has to stay. It does nothing from now on.
        if getattr(owner, name) is ours:
            setattr(owner, name, torchs)

    undo.callback(restore)


@functools.cache
def _gradients() -> ModuleType:
    from . import gradients

    return gradients


def _is_ours_now() -> bool:
    return is_on() and not status.is_resting and _gradients().may_run()


def _clipping(torchs: Function) -> Function:
    def clip_grad_norm_(*args: Any, **kwargs: Any) -> Any:
        is_traced = torch.compiler.is_dynamo_compiling() or patching.dynamo_callback() is not None
        if is_traced or not _is_ours_now():
            return torchs(*args, **kwargs)
        return _gradients().clip(torchs, options_in_force().get("compile"), *args, **kwargs)

    return clip_grad_norm_


def _unscaling(torchs: Function) -> Function:
    def unscale(self: Any, optimizer: Any, inv_scale: Any, found_inf: Any, allow_fp16: bool) -> Any:
        is_traced = torch.compiler.is_dynamo_compiling() or patching.dynamo_callback() is not None
        if not is_traced and _is_ours_now():
            compile = options_in_force().get("compile")
            found = _gradients().unscale(params_of(optimizer), inv_scale, allow_fp16, compile)
            if found is not None:
                return {found.device: torch.maximum(found, found_inf)}
        return torchs(self, optimizer, inv_scale, found_inf, allow_fp16)

    return unscale


def _zeroing(torchs: Function) -> Function:
    def zero_grad(self: Optimizer, set_to_none: bool = True) -> None:
        is_traced = torch.compiler.is_dynamo_compiling() or patching.dynamo_callback() is not None
        if is_traced or not _is_ours_now():
            torchs(self, set_to_none)
        elif set_to_none:
            # A loop that runs in C.
            deque(map(setattr, params_of(self), repeat("grad"), repeat(None)), maxlen=0)
        elif not _gradients().zero(params_of(self), options_in_force().get("compile")):
            torchs(self, set_to_none)

    return zero_grad


def params_of(optimizer: Optimizer) -> list[torch.Tensor]:
    params: list[torch.Tensor] = []
    for group in optimizer.param_groups:
        params += group["params"]
    return params
