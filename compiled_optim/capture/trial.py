"""Looks at one real step, to learn what it uses and whether a graph can hold it."""

import sys
import threading
import traceback
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.overrides import TorchFunctionMode

from .._torch import modes, private
from ..optimizers.base import BaseOptimizer
from . import obstacles
from .bytecode import is_library
from .frozen import params_of
from .reads import is_constant

_HERE = Path(__file__).parent
_ENTRY = str(_HERE / "call.py")
_ENGINE = tuple(str(_HERE.parent / layer) for layer in ("runtime", "storage", "backends"))


class Trial:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.steps: Counter[Optimizer] = Counter()
        self.modules: dict[int, nn.Module] = {}
        # The tensors from before the step that it has used, and those that it has changed.
        self.used: dict[int, Tensor] = {}
        self.written: dict[int, Tensor] = {}
        self.generators: list[torch.Generator] = []
        # The first thing that a graph cannot do, with the user's line.
        self.obstacle: str | None = None
        self._thread, self._is_checking = threading.get_ident(), False
        self._new_memory: set[int] = set()
        self._new_tensors: set[int] = set()
        self._numbers_at_steps: list[tuple[Optimizer, list[Any], str]] = []
        self._from_python: dict[int, Tensor] = {}

    @contextmanager
    def noting_optimizers(self) -> Iterator[None]:
        """Not for the calls that warm torch.compile up, which would compile the hook in."""
        with register_optimizer_step_post_hook(self._note_step):
            yield

    @contextmanager
    def noting_all(self) -> Iterator[None]:
        self._is_checking = True
        with (
            self.noting_optimizers(),
            register_module_forward_pre_hook(self._note_module),
            modes.as_a_capture_sees_it(),
            warnings.catch_warnings(),
            _Calls(self),
            _Operations(self),
        ):
            warnings.filterwarnings("ignore", ".*when there are global hooks on modules")
            yield
        for optimizer, numbers, where in self._numbers_at_steps:
            if not self.obstacle and numbers != _numbers_of(optimizer):
                self.obstacle = _message(obstacles.PASSING_NUMBER, where)

    def weights(self) -> list[Tensor]:
        used = [tensor for tensor in self.used.values() if tensor.requires_grad and tensor.is_leaf]
        return used + params_of(self.steps)

    def forget(self, tensors: Iterable[Tensor]) -> None:
        """Leave out what was there before the step, but will be another tensor next time."""
        for key in map(id, tensors):
            self.used.pop(key, None)
            self.written.pop(key, None)

    def _note_module(self, module: nn.Module, _: Any) -> None:
        if threading.get_ident() == self._thread:
            self.modules[id(module)] = module

    def _note_step(self, optimizer: Optimizer, *_: Any) -> None:
        if threading.get_ident() != self._thread:
            return
        self.steps[optimizer] += 1
        if not self._is_checking:
            return
        if isinstance(optimizer, BaseOptimizer):
            where = _users_line([*_frames_of_the_step()])
            self._numbers_at_steps.append((optimizer, _numbers_of(optimizer), where))
            # Kernels read gradients by address, which is no operation.
            grads = [p.grad for p in params_of([optimizer]) if p.grad is not None]
            self.used.update((id(g), g) for g in map(private.local_shard, grads) if self._is_old(g))
        elif obstacle := obstacles.of_optimizer(optimizer):
            self._refuse(obstacle)

    def _is_on_host(self, tensor: Tensor) -> bool:
        """In a rehearsal all is on the CPU, but Python's numbers would stay there on a GPU too."""
        is_rehearsal = self.device.type == "cpu"
        return id(tensor) in self._from_python if is_rehearsal else tensor.is_cpu

    def _is_old(self, tensor: Tensor) -> bool:
        return (
            private.native_handle(tensor) not in self._new_tensors
            and modes.memory_of(tensor) not in self._new_memory
        )

    def _note_operation(self, op: Any, args: Any, kwargs: Any, given: list[Tensor]) -> Any:
        if modes.name_of(op) == "lift_fresh":  # its argument has just been made from Python's data
            self._new_memory.add(modes.memory_of(args[0]))
            self._from_python[id(args[0])] = args[0]
        old = {id(t): t for t in given if self._is_old(t)}
        known = set(map(modes.memory_of, given))
        result = op(*args, **kwargs)
        results = list(modes.tensors_in(result))
        if not _is_inside_engine():
            written = [t for t in modes.written_by(op, args, kwargs) if id(t) in old]
            self.used.update(old)
            self.written.update((id(t), t) for t in written)
            operation = obstacles.Operation(op, args, kwargs, given, results, written)
            if obstacle := obstacles.of_operation(operation, self.device, self._is_on_host):
                self._refuse(obstacle)
            if (generator := kwargs.get("generator")) and generator.device.type != "cpu":
                self.generators.append(generator)
        self._new_tensors.update(private.native_handle(t) for t in results if id(t) not in old)
        self._new_memory.update({*map(modes.memory_of, results)} - known)
        return result

    def _refuse(self, obstacle: obstacles.Obstacle) -> None:
        if self.obstacle or _is_inside_engine():
            return
        frames = [*_frames_of_the_step()]
        # Inductor turns a tensor that is made from Python's numbers into a constant.
        if obstacle is obstacles.UPLOAD and any(map(modes.is_compiled_call, frames)):
            return
        files = [frame.f_code.co_filename for frame in frames]
        obstacle = obstacles.explained(obstacle, [*takewhile(is_library, files)])
        self.obstacle = _message(obstacle, _users_line(frames))


class _Operations(modes.DispatchMode):
    def __init__(self, trial: Trial) -> None:
        super().__init__()
        self._trial = trial

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = list(modes.tensors_in(*args, *kwargs.values()))
        if any(map(private.intercepts_operations, given)):
            return NotImplemented  # it comes back as operations on the plain tensors inside
        return self._trial._note_operation(op, args, kwargs, given)


class _Calls(TorchFunctionMode):
    """On a CPU, some ways to and from the host are no operations."""

    def __init__(self, trial: Trial) -> None:
        super().__init__()
        self._trial = trial

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        trial, kwargs = self._trial, kwargs or {}
        if obstacle := obstacles.of_call(call, args, kwargs, trial.device):
            trial._refuse(obstacle)
        before, result = trial.obstacle, call(*args, **kwargs)
        if obstacles.reads_only_on_a_cpu(call, args, kwargs):
            trial.obstacle = before
        return result


def _message(obstacle: obstacles.Obstacle, where: str) -> str:
    return f"{obstacle.cause}, which a CUDA graph cannot do:\n{where}{obstacle.advice}"


def _users_line(frames: list[FrameType]) -> str:
    """As a traceback shows it. If all the code is installed, the outermost is the user's."""
    own = [frame for frame in frames if not is_library(frame.f_code.co_filename)]
    return "".join(traceback.format_stack((own or frames[::-1])[0], limit=1)) if frames else ""


def _numbers_of(optimizer: Optimizer) -> list[Any]:
    groups = optimizer.param_groups
    return [value for group in groups for value in group.values() if is_constant(value)]


def _frames_of_the_step() -> Iterator[FrameType]:
    """From the innermost outward, without this package's own."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename != _ENTRY:
        if frame.f_code.co_filename != __file__:
            yield frame
        frame = frame.f_back


def _is_inside_engine() -> bool:
    """The engine looks after its own memory, and does other work in a capture than before one."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and not frame.f_code.co_filename.startswith(_ENGINE):
        frame = frame.f_back
    return frame is not None
