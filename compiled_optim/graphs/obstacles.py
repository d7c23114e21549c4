"""What a CUDA graph cannot hold, and what to write instead."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from compiled_optim._torch import modes

from . import frames


class Obstacle(NamedTuple):
    cause: str
    advice: str


@dataclass(slots=True)
class Operation:
    op: Any
    facts: modes.Facts
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    given: list[Tensor]
    # Whether it is a part of an optimizer's update.
    is_engines: bool
    results: list[Tensor] = field(default_factory=list)
    written: list[Tensor] = field(default_factory=list)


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
_CHECKED_FACTORS = Obstacle(
    "it checks on the host whether a matrix could be factorised",
    "Use torch.linalg's cholesky_ex, inv_ex or solve_ex. Give MultivariateNormal the factor of "
    "cholesky_ex as scale_tril=.",
)
_SPECTRUM = Obstacle(
    "it finds eigenvalues or singular values, for which torch reads on the host",
    "Do that outside the function, and pass the result as an argument.",
)
_UNSEEN_KERNEL = Obstacle(
    "it reads a tensor that no operation has written, so a kernel has been called past torch",
    "Register that kernel with torch.library.custom_op, or leave out compile=True.",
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
_READ_INSIDE = {
    **dict.fromkeys(("_linalg_check_errors", "cholesky", "cholesky_inverse"), _CHECKED_FACTORS),
    **dict.fromkeys(("_linalg_eigh", "_linalg_svd", "linalg_eig"), _SPECTRUM),
}
# These make a tensor and write nothing into it.
ALLOCATORS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_TO_HOST = {"tolist", "numpy", "cpu", "__array__", "__repr__", "__format__"}


class Checks:
    """Collects the obstacles of one call, each with its lines.

    Args:
        device: Where the graph would run.
        must_see_all: Whether the graph will be made of the recorded operations alone.
    """

    def __init__(self, device: torch.device, must_see_all: bool) -> None:
        self.device, self._must_see_all = device, must_see_all
        # The first device but the CPU that the call has used.
        self.accelerator: torch.device | None = None
        # While this is not 0, what looks like a read on the host would be none on a GPU.
        self.excuses = 0
        # By their lines, since one line often meets the same obstacle several times.
        self._found: dict[tuple[str, frames.Line | None], str] = {}
        self._from_python: set[int] = set()
        self._unwritten: set[int] = set()

    def messages(self) -> list[str]:
        return [*self._found.values()]

    def refuse(self, obstacle: Obstacle, stack: list[frames.Line] | None = None) -> None:
        stack = frames.stack_of_the_call() if stack is None else stack
        users = frames.users_part(stack)
        obstacle = _explained(obstacle, stack[: max(users, 0)])
        message = (
            f"{obstacle.cause}, which a graph cannot do:\n{frames.show(stack)}{obstacle.advice}"
        )
        self._found.setdefault((obstacle.cause, stack[users] if stack else None), message)

    def before_call(self, call: Any, args: Any, kwargs: Any) -> bool:
        """Check a function of torch. Return whether its operations are excused."""
        obstacle = _of_call(call, args, kwargs, self.device)
        if obstacle and not (self.excuses or frames.is_inside_engine() or _is_constant(obstacle)):
            self.refuse(obstacle)
        return obstacle is not None or _reads_only_on_a_cpu(call, args, kwargs)

    def after_operation(self, operation: Operation, is_new: Callable[[Tensor], bool]) -> None:
        if self.accelerator is None:
            tensors = (*operation.given, *operation.results)
            self.accelerator = next(
                (t.device for t in tensors if not (t.is_cpu or t.is_meta)), None
            )
        if operation.facts.name == "lift_fresh":
            self._from_python.add(modes.memory_of(operation.args[0]))
        obstacle = _of_operation(operation, self.device, self._is_on_host, is_new)
        if self._must_see_all:
            obstacle = self._of_unwritten(operation) or obstacle
        if obstacle and not (self.excuses or _is_constant(obstacle)):
            self.refuse(obstacle)

    def _is_on_host(self, tensor: Tensor) -> bool:
        """In a rehearsal all is on the CPU, but Python's numbers would stay there on a GPU too."""
        is_rehearsal = self.device.type == "cpu"
        return modes.memory_of(tensor) in self._from_python if is_rehearsal else tensor.is_cpu

    def _of_unwritten(self, operation: Operation) -> Obstacle | None:
        name = operation.facts.name
        if name in ALLOCATORS:
            self._unwritten.update(modes.memory_of(t) for t in operation.results if t.numel())
        if not self._unwritten or name in ALLOCATORS or name.endswith("_like") or "new_" in name:
            return None
        # Another library's operator may write without saying so.
        written = operation.written if operation.op.namespace == "aten" else operation.given
        self._unwritten.difference_update(map(modes.memory_of, written))
        is_read = not self._unwritten.isdisjoint(map(modes.memory_of, operation.given))
        return _UNSEEN_KERNEL if is_read else None


def _is_constant(obstacle: Obstacle) -> bool:
    """Inductor turns a tensor that compiled code makes from Python's numbers into a constant."""
    frame: Any = sys._getframe() if obstacle is UPLOAD else None
    while frame is not None and not modes.is_compiled_call(frame):
        frame = frame.f_back
    return frame is not None


def _explained(obstacle: Obstacle, inside: list[frames.Line]) -> Obstacle:
    """`inside` has the lines that the user's line has led to, from the innermost outward."""
    for line in inside if obstacle in (READ, _ON_HOST) else ():
        for part, better in _BY_FILE.items():
            if part in line.filename.replace(os.sep, "/"):
                is_check = line.function in ("__init__", "_validate_sample")
                return better if is_check or "distributions" not in part else obstacle
    return obstacle


def of_optimizer(optimizer: Optimizer) -> Obstacle | None:
    is_capturable = all(group.get("capturable", True) for group in optimizer.param_groups)
    return None if is_capturable else _TORCH_OPTIMIZER


def _of_call(call: Any, args: Any, kwargs: Any, device: torch.device) -> Obstacle | None:
    name = getattr(call, "__name__", "")
    if name in _TO_HOST and isinstance(args[0], Tensor) and args[0].device == device:
        return READ
    is_made_there = name == "new_tensor" or kwargs.get("device") is not None
    if name in ("tensor", "as_tensor", "new_tensor") and is_made_there and device.type == "cpu":
        data = args[-1] if args else kwargs.get("data")
        is_empty = isinstance(data, list | tuple) and not data
        return None if isinstance(data, Tensor) or is_empty else UPLOAD
    return None


def _reads_only_on_a_cpu(call: Any, args: Any, kwargs: Any) -> bool:
    """Only a CPU checks the range of one_hot's classes on the host."""
    is_one_hot = call is torch.nn.functional.one_hot
    return is_one_hot and (args[1] if len(args) > 1 else kwargs.get("num_classes", -1)) != -1


def _of_operation(
    operation: Operation,
    device: torch.device,
    is_on_host: Callable[[Tensor], bool],
    is_new: Callable[[Tensor], bool],
) -> Obstacle | None:
    op, args, kwargs, results = operation.op, operation.args, operation.kwargs, operation.results
    name = operation.facts.name
    tensors = [t for t in (*operation.given, *results) if not t.is_meta]
    if name in ("lift_fresh", "_to_copy") and not args[0].numel():  # there is nothing to copy
        return None
    if any(tensor.device != device and not tensor.is_cpu for tensor in tensors):
        return _OTHER_DEVICE
    if name == "lift_fresh":
        # A rehearsal never sees the move to the device. Only one number can do without that.
        is_moved = args[0].ndim if device.type == "cpu" else not args[0].is_cpu
        return UPLOAD if is_moved else None
    if all(map(is_on_host, tensors)):
        changes_old = not all(map(is_new, operation.written))
        return _ON_HOST if tensors and (changes_old or operation.facts.is_random) else None
    if name in _READ_INSIDE:
        return _READ_INSIDE[name]
    if torch.Tag.data_dependent_output in op.tags:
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
    is_dynamic |= any(t.is_sparse for t in operation.written) and name == "add_"
    return SHAPE if is_dynamic or name in ("_pack_padded_sequence", "_coalesce") else None


def _of_indexing(args: Any, is_on_host: Callable[[Tensor], bool]) -> Obstacle | None:
    indices, values = list(modes.tensors_in(args[1])), args[2:3]
    if any(index.dtype in (torch.bool, torch.uint8) for index in indices):
        # `x[mask] = number` becomes a masked_fill.
        is_fill = len(indices) == 1 and values and is_on_host(values[0])
        return None if is_fill else SHAPE
    return UPLOAD if any(map(is_on_host, (*indices, *values))) else None
