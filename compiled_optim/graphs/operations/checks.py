"""Finds the operations of a call that a CUDA graph could not hold, on a CPU too."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from compiled_optim._torch import modes
from compiled_optim.graphs import frames

from . import obstacles
from .obstacles import Obstacle
from .operation import ALLOCATORS, Operation

# These read on the host inside their CUDA implementation, where no tag says so.
_READ_INSIDE = {
    **dict.fromkeys(
        ("_linalg_check_errors", "cholesky", "cholesky_inverse"), obstacles.CHECKED_FACTORS
    ),
    **dict.fromkeys(("_linalg_eigh", "_linalg_svd", "linalg_eig"), obstacles.SPECTRUM),
}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_TO_HOST = {"tolist", "numpy", "cpu", "__array__", "__repr__", "__format__"}


class Checks:
    """Collects the obstacles of one call, each with the lines that led to it.

    Args:
        device: Where the graph would run.
        must_see_all: Whether the graph will be made of the recorded operations alone.
    """

    def __init__(self, device: torch.device, must_see_all: bool) -> None:
        self.device = device
        self._must_see_all = must_see_all
        # The first device but the CPU that the call has used.
        self.accelerator: torch.device | None = None
        # The number of running functions whose operations are exempt from the checks, because
        # their obstacle is known already or would be none on a GPU.
        self.exempt_depth = 0
        # By their lines, since one line often meets the same obstacle several times.
        self._found: dict[tuple[str, frames.SourceLine | None], str] = {}
        self._from_python: set[int] = set()
        self._unwritten: set[int] = set()

    def messages(self) -> list[str]:
        return list(self._found.values())

    def refuse(self, obstacle: Obstacle, stack: list[frames.SourceLine] | None = None) -> None:
        stack = frames.stack_of_the_call() if stack is None else stack
        users = frames.users_part(stack)
        obstacle = obstacles.explained(obstacle, stack[: max(users, 0)])
        message = (
            f"{obstacle.cause}, which a graph cannot do:\n{frames.show(stack)}{obstacle.advice}"
        )
        self._found.setdefault((obstacle.cause, stack[users] if stack else None), message)

    def before_call(self, call: Any, args: Any, kwargs: Any) -> bool:
        """Check a function of torch. Return whether its operations are exempt."""
        obstacle = _of_call(call, args, kwargs, self.device)
        if obstacle and not (
            self.exempt_depth or frames.is_inside_engine() or _is_constant(obstacle)
        ):
            self.refuse(obstacle)
        return obstacle is not None or _reads_only_on_a_cpu(call, args, kwargs)

    def after_operation(self, operation: Operation, is_new: Callable[[Tensor], bool]) -> None:
        if self.accelerator is None:
            tensors = operation.inputs + operation.results
            devices = (each.device for each in tensors if not (each.is_cpu or each.is_meta))
            self.accelerator = next(devices, None)
        if operation.facts.name == "lift_fresh":
            self._from_python.add(modes.memory_of(operation.args[0]))
        obstacle = _of_operation(operation, self.device, self._is_on_host, is_new)
        if self._must_see_all:
            obstacle = self._of_unwritten(operation) or obstacle
        if obstacle and not (self.exempt_depth or _is_constant(obstacle)):
            self.refuse(obstacle)

    def _is_on_host(self, tensor: Tensor) -> bool:
        """In a rehearsal all is on the CPU, but Python's numbers would stay there on a GPU too."""
        is_rehearsal = self.device.type == "cpu"
        return modes.memory_of(tensor) in self._from_python if is_rehearsal else tensor.is_cpu

    def _of_unwritten(self, operation: Operation) -> Obstacle | None:
        """Find a read of memory that was allocated, and that no operation has written since."""
        name = operation.facts.name
        if name in ALLOCATORS:
            self._unwritten.update(modes.memory_of(t) for t in operation.results if t.numel())
        if not self._unwritten or name in ALLOCATORS or name.endswith("_like") or "new_" in name:
            return None
        # Another library's operator may write without saying so.
        written = operation.written if operation.op.namespace == "aten" else operation.inputs
        self._unwritten.difference_update(map(modes.memory_of, written))
        is_read = not self._unwritten.isdisjoint(map(modes.memory_of, operation.inputs))
        return obstacles.UNSEEN_KERNEL if is_read else None


def _is_constant(obstacle: Obstacle) -> bool:
    """Inductor turns a tensor that compiled code makes from Python's numbers into a constant."""
    if obstacle is not obstacles.UPLOAD:
        return False
    frame: Any = sys._getframe()
    while frame is not None and not modes.is_compiled_call(frame):
        frame = frame.f_back
    return frame is not None


def _of_call(call: Any, args: Any, kwargs: Any, device: torch.device) -> Obstacle | None:
    name = getattr(call, "__name__", "")
    if name in _TO_HOST and isinstance(args[0], Tensor) and args[0].device == device:
        return obstacles.READ
    is_made_there = name == "new_tensor" or kwargs.get("device") is not None
    if name in ("tensor", "as_tensor", "new_tensor") and is_made_there and device.type == "cpu":
        data = args[-1] if args else kwargs.get("data")
        is_empty = isinstance(data, list | tuple) and not data
        return None if isinstance(data, Tensor) or is_empty else obstacles.UPLOAD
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
    tensors = [t for t in operation.inputs + results if not t.is_meta]
    if name in ("lift_fresh", "_to_copy") and not args[0].numel():  # there is nothing to copy
        return None
    if any(tensor.device != device and not tensor.is_cpu for tensor in tensors):
        return obstacles.OTHER_DEVICE
    if name == "lift_fresh":
        # A rehearsal never sees the move to the device. Only one number can do without that.
        is_moved = args[0].ndim if device.type == "cpu" else not args[0].is_cpu
        return obstacles.UPLOAD if is_moved else None
    if all(map(is_on_host, tensors)):
        changes_old = not all(map(is_new, operation.written))
        return obstacles.ON_HOST if tensors and (changes_old or operation.facts.is_random) else None
    if name in _READ_INSIDE:
        return _READ_INSIDE[name]
    if torch.Tag.data_dependent_output in op.tags:
        return obstacles.READ
    if name == "normal" and isinstance(args[1], Tensor):
        return obstacles.NORMAL
    if name in _INDEXING:
        return _of_indexing(args, is_on_host)
    if name in ("_to_copy", "copy_") and any(t.device != device for t in results):
        return obstacles.READ
    if name == "copy_" and is_on_host(args[1]):
        return obstacles.UPLOAD
    if name == "_to_copy" and args[0].device != device:
        return obstacles.UPLOAD
    is_dynamic = torch.Tag.dynamic_output_shape in op.tags and kwargs.get("output_size") is None
    # Adding up a sparse tensor's entries, or adding to them, changes how many there are.
    is_dynamic |= any(t.is_sparse for t in operation.written) and name == "add_"
    return obstacles.SHAPE if is_dynamic or name in ("_pack_padded_sequence", "_coalesce") else None


def _of_indexing(args: Any, is_on_host: Callable[[Tensor], bool]) -> Obstacle | None:
    indices = list(modes.tensors_in(args[1]))
    values = args[2:3]
    if any(index.dtype in (torch.bool, torch.uint8) for index in indices):
        # `x[mask] = number` becomes a masked_fill.
        is_fill = len(indices) == 1 and values and is_on_host(values[0])
        return None if is_fill else obstacles.SHAPE
    return obstacles.UPLOAD if any(map(is_on_host, (*indices, *values))) else None
