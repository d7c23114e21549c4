"""What a CUDA graph cannot hold, and what to write instead."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from .._torch import modes


class Obstacle(NamedTuple):
    cause: str
    advice: str


class Operation(NamedTuple):
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    given: list[Tensor]
    results: list[Tensor]
    # The tensors from before the step that it changes.
    written: list[Tensor]


READ = Obstacle(
    "it reads a tensor's value on the host",
    "Return the tensor and read it after the call. For an `if`, use torch.where.",
)
SHAPE = Obstacle(
    "it makes a tensor whose shape depends on data",
    "Keep every element, and multiply by the mask or use torch.where.",
)
UPLOAD = Obstacle(
    "it copies data from the host to the device",
    "Make the tensor outside the function, or pass it as an argument. For a constant, use "
    "torch.full, fill_ or index_fill_.",
)
PASSING_NUMBER = Obstacle(
    "it steps an optimizer with hyper-parameters that it then changes",
    "Set them outside the function, or make them tensors on the device and change those in place.",
)
_ON_HOST = Obstacle(
    "it changes a tensor on the CPU, or draws random numbers there, anew at each call",
    "Keep that tensor on the model's device, or pass it as an argument.",
)
_OTHER_DEVICE = Obstacle("it works on a second device", "Give each device a function of its own.")
_NORMAL = Obstacle(
    "it calls torch.normal, which checks a tensor `std` on the host",
    "Use a distribution's rsample(), or mean + std * torch.randn_like(mean).",
)
_TORCH_OPTIMIZER = Obstacle(
    "it steps an optimizer that is not capturable, and so counts or decides on the host",
    "Use compiled_optim.convert(optimizer), or give torch's capturable=True if it takes that.",
)
# Better advice, where the obstacle lies in one of torch's files.
_BY_FILE = {
    "torch/optim/lr_scheduler.py": Obstacle(READ.cause, "Step the scheduler after the call."),
    "torch/optim/swa_utils.py": Obstacle(
        READ.cause, "Give the optimizer ema_decay=, or average with lerp_() in the function."
    ),
    "torch/optim/": _TORCH_OPTIMIZER,
    "torch/amp/grad_scaler.py": Obstacle(
        "it lets GradScaler read a tensor's value on the host",
        "Give the optimizer fused_unscale=True, and call get_scale() outside the function.",
    ),
    "torch/distributions/": Obstacle(
        "it lets a distribution check its arguments on the host",
        "Give the distribution validate_args=False.",
    ),
}

# These read on the host inside their CUDA implementation, where no tag says so.
_READ_INSIDE = {"_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "linalg_eig"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_TO_HOST = {"tolist", "numpy", "cpu", "__array__", "__repr__", "__format__"}


def explained(obstacle: Obstacle, files: list[str]) -> Obstacle:
    """`files` are those of the stack inside the user's line, from the innermost outward."""
    for file in files if obstacle in (READ, _ON_HOST) else ():
        for part, better in _BY_FILE.items():
            if part in file.replace(os.sep, "/"):
                return better
    return obstacle


def of_optimizer(optimizer: Optimizer) -> Obstacle | None:
    is_capturable = all(group.get("capturable", True) for group in optimizer.param_groups)
    return None if is_capturable else _TORCH_OPTIMIZER


def of_call(call: Any, args: Any, kwargs: Any, device: torch.device) -> Obstacle | None:
    name = getattr(call, "__name__", "")
    if name in _TO_HOST and isinstance(args[0], Tensor) and args[0].device == device:
        return READ
    is_made_there = name == "new_tensor" or kwargs.get("device") is not None
    if name in ("tensor", "as_tensor", "new_tensor") and is_made_there and device.type == "cpu":
        return None if args and isinstance(args[-1], Tensor) else UPLOAD
    return None


def reads_only_on_a_cpu(call: Any, args: Any, kwargs: Any) -> bool:
    """Only a CPU checks the range of one_hot's classes on the host."""
    is_one_hot = call is torch.nn.functional.one_hot
    return is_one_hot and (args[1] if len(args) > 1 else kwargs.get("num_classes", -1)) != -1


def of_operation(
    operation: Operation, device: torch.device, is_on_host: Callable[[Tensor], bool]
) -> Obstacle | None:
    op, args, kwargs, given, results, written = operation
    name, tensors = modes.name_of(op), [t for t in (*given, *results) if not t.is_meta]
    if any(tensor.device != device and not tensor.is_cpu for tensor in tensors):
        return _OTHER_DEVICE
    if name == "lift_fresh":
        # A rehearsal never sees the move to the device. Only one number can do without that.
        is_moved = args[0].ndim if device.type == "cpu" else not args[0].is_cpu
        return UPLOAD if is_moved else None
    if all(map(is_on_host, tensors)):
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        return _ON_HOST if tensors and (written or is_random) else None
    if torch.Tag.data_dependent_output in op.tags or name in _READ_INSIDE:
        return READ
    if name == "normal" and isinstance(args[1], Tensor):
        return _NORMAL
    if name in _INDEXING:
        return _of_indexing(args, is_on_host)
    if name in ("_to_copy", "copy_") and any(t.device != device for t in results):
        return READ
    if name == "copy_" and is_on_host(args[1]):
        return UPLOAD
    if name == "_to_copy" and args[0].device != device:
        return UPLOAD
    is_dynamic = torch.Tag.dynamic_output_shape in op.tags and kwargs.get("output_size") is None
    # Adding up a sparse tensor's entries, or adding to them, changes how many there are.
    is_dynamic |= any(t.is_sparse for t in modes.written_by(op, args, kwargs)) and name == "add_"
    return SHAPE if is_dynamic or name in ("_pack_padded_sequence", "_coalesce") else None


def _of_indexing(args: Any, is_on_host: Callable[[Tensor], bool]) -> Obstacle | None:
    indices, values = list(modes.tensors_in(args[1])), args[2:3]
    if any(index.dtype in (torch.bool, torch.uint8) for index in indices):
        # `x[mask] = number` becomes a masked_fill.
        is_fill = len(indices) == 1 and values and is_on_host(values[0])
        return None if is_fill else SHAPE
    return UPLOAD if any(map(is_on_host, (*indices, *values))) else None
