"""Clips, unscales and zeroes gradients in a fixed number of launches, with torch's results."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch import cuda, patching, private
from compiled_optim.engine.compile_mode import Compile
from compiled_optim.engine.gradient_rule import GradientRule
from compiled_optim.rules.gradients import clipped, divided, unscaled, zeroed

_clip = GradientRule("clip_grad_norm_", clipped)
_unscale = GradientRule("GradScaler.unscale_", unscaled)
_divide = GradientRule("GradScaler.step", divided)
_zero = GradientRule("zero_grad", zeroed)


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """torch.nn.utils.clip_grad_norm_, in a fixed number of launches for any number of tensors.

    It scales the gradients in place, and returns the total norm that they had before. An
    optimizer's `max_grad_norm` is faster still, since it never writes the gradients.

    torch's function does the work for any norm but the Euclidean, for `error_if_nonfinite`, for
    gradients that are sparse, sharded or on several devices, and in a call that is being compiled,
    captured or profiled.

    Args:
        parameters: A tensor or several, whose gradients are clipped.
        max_norm: The largest total norm that the gradients may keep.
        norm_type: The order of the norm.
        error_if_nonfinite: Raise if the total norm is inf or NaN.
        foreach: Chooses among torch's implementations, where the call is left to torch.
    """
    torch_clip = torch.nn.utils.clip_grad_norm_
    is_traced = torch.compiler.is_dynamo_compiling() or patching.dynamo_callback() is not None
    if is_traced or not may_use_kernels():
        return torch_clip(parameters, max_norm, norm_type, error_if_nonfinite, foreach)
    return clip(torch_clip, None, parameters, max_norm, norm_type, error_if_nonfinite, foreach)


def may_use_kernels() -> bool:
    """False while operations are recorded, captured or profiled, which must show torch's."""
    return not (private.are_operations_watched() or cuda.is_any_capturing())


def clip(
    torch_clip: Callable[..., Tensor],
    compile: Compile,
    /,
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Clip with our kernels if they can, and else with the function `torch_clip`."""
    params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if params and norm_type == 2 and not error_if_nonfinite:
        norm = _clip.run(params, {"max_norm": float(max_norm)}, compile)
        if isinstance(norm, Tensor):
            return norm
    # If there are no parameters, torch gets the original argument, to warn of an empty generator.
    return torch_clip(params or parameters, max_norm, norm_type, error_if_nonfinite, foreach)


def unscale(
    params: list[Tensor], inv_scale: Tensor, allow_fp16: bool, compile: Compile
) -> Tensor | None:
    """Multiply the gradients by `inv_scale`. Return 1 if any was not finite, and else 0.

    Returns None, with nothing written, if the work has to be left to torch.
    """

    def accepts(tables: Any) -> bool:
        return tables.device == inv_scale.device and (allow_fp16 or not tables.has_fp16)

    found = _unscale.run(params, {"inv_scale": inv_scale}, compile, accepts)
    return found.float() if isinstance(found, Tensor) else None


def zero(params: list[Tensor], compile: Compile) -> bool:
    """Zero the gradients in place. Return False if the work has to be left to torch."""
    return _zero.run(params, {}, compile) is True


def divide_unless_skipped(
    params: list[Tensor], scale: Tensor, found_inf: Any, compile: Compile
) -> None:
    """Divide the gradients by `scale`, unless `found_inf` says that the step was skipped."""
    numbers = {"scale": scale, "found_inf": found_inf}
    if may_use_kernels() and _divide.run(params, numbers, compile):
        return
    divisor = torch.where(torch.as_tensor(found_inf, device=scale.device) > 0, 1.0, scale)
    by_device: dict[torch.device, list[Tensor]] = {}
    for param in params:
        if param.grad is not None:
            grad = private.local_shard(param.grad)
            by_device.setdefault(grad.device, []).append(grad)
    for device, grads in by_device.items():
        private.divide_each(grads, divisor.reshape(()).to(device))
