"""What `enable` puts behind `clip_grad_norm_`, `GradScaler.unscale_` and `zero_grad`.

This module may be imported while torch itself still is, so it imports our kernels only when they
are first used.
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
from compiled_optim.integrations.parameters import params_of

from .patches import patch
from .status import is_on, options_in_force, profiler

AnyCallable = Callable[..., Any]
# The parts of an update, besides the step, whose functions the switch replaces.
PARTS = ("clipping", "unscaling", "zero_grad")


def install(undo: ExitStack) -> None:
    wrappers = {"clipping": _clipping, "unscaling": _unscaling, "zero_grad": _zeroing}
    wrap_each(lambda part, original: wrappers[part](original), undo)


def wrap_each(wrap: Callable[[str, AnyCallable], AnyCallable], undo: ExitStack) -> None:
    """Replace the function of each of the `PARTS` with `wrap(part, function)`."""
    attributes = {
        "clipping": (_cell_of_clipping(), "cell_contents"),
        "unscaling": (GradScaler, patching.UNSCALE_METHOD),
        "zero_grad": (Optimizer, "zero_grad"),
    }
    for part, (owner, name) in attributes.items():
        if owner is not None:
            patch(owner, name, wrap(part, getattr(owner, name)), undo)


@functools.cache
def _cell_of_clipping() -> object:
    """Patching this cell also reaches a script that has imported the function by name."""
    return patching.body_cell("clip_grad_norm_", clip_grad.clip_grad_norm_)


@functools.cache
def _gradients() -> ModuleType:
    from compiled_optim.integrations import gradients

    return gradients


def _may_use_kernels() -> bool:
    return is_on() and not profiler.is_suspended and _gradients().may_use_kernels()


# Each wrapper tests for torch.compile in its own body. Dynamo would compile a helper as a frame of
# its own.


def _clipping(original: AnyCallable) -> AnyCallable:
    def clip_grad_norm_(*args: Any, **kwargs: Any) -> Any:
        is_traced = torch.compiler.is_dynamo_compiling() or patching.dynamo_callback() is not None
        if is_traced or not _may_use_kernels():
            return original(*args, **kwargs)
        return _gradients().clip(original, options_in_force().get("compile"), *args, **kwargs)

    return clip_grad_norm_


def _unscaling(original: AnyCallable) -> AnyCallable:
    def unscale(self: Any, optimizer: Any, inv_scale: Any, found_inf: Any, allow_fp16: bool) -> Any:
        is_traced = torch.compiler.is_dynamo_compiling() or patching.dynamo_callback() is not None
        if not is_traced and _may_use_kernels():
            compile = options_in_force().get("compile")
            found = _gradients().unscale(params_of(optimizer), inv_scale, allow_fp16, compile)
            if found is not None:
                return {found.device: torch.maximum(found, found_inf)}
        return original(self, optimizer, inv_scale, found_inf, allow_fp16)

    return unscale


def _zeroing(original: AnyCallable) -> AnyCallable:
    def zero_grad(self: Optimizer, set_to_none: bool = True) -> None:
        is_traced = torch.compiler.is_dynamo_compiling() or patching.dynamo_callback() is not None
        if is_traced or not _may_use_kernels():
            original(self, set_to_none)
        elif set_to_none:
            # This is `for param in params: param.grad = None`, with the loop running in C.
            deque(map(setattr, params_of(self), repeat("grad"), repeat(None)), maxlen=0)
        elif not _gradients().zero(params_of(self), options_in_force().get("compile")):
            original(self, set_to_none)

    return zero_grad
