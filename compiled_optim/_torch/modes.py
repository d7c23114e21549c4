"""What torch keeps private of looking at operations as they run."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .private import _find

DispatchMode: Any = _find("torch.utils._python_dispatch:TorchDispatchMode", object)
# (targets, sources, non_blocking)
copy_each = _find("torch:_foreach_copy_", lambda *lists: [*map(Tensor.copy_, *lists[:2])])


def tensors_in(*values: Any) -> Iterator[Tensor]:
    """The tensors among an operation's arguments or results."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(*value)


def written_by(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The arguments that an operation changes in place."""
    formals = op._schema.arguments
    given = dict(zip((formal.name for formal in formals), args, strict=False)) | kwargs
    names = [each.name for each in formals if each.alias_info and each.alias_info.is_write]
    return list(tensors_in(*map(given.get, names)))


def name_of(op: Any) -> str:
    """Such as "add_", without the namespace or the overload."""
    return op.overloadpacket.__name__


def memory_of(tensor: Tensor) -> int:
    """A number that a tensor shares with its views."""
    return (tensor.untyped_storage() if tensor.layout == torch.strided else tensor)._cdata


def wait_for_collective(op: Any, result: Any) -> None:
    if op.namespace == "_c10d_functional":
        for tensor in tensors_in(result):
            torch.ops._c10d_functional.wait_tensor(tensor)
    elif op.namespace == "c10d" and result is not None:
        torch.distributed.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()


def forward_hooks(module: nn.Module) -> tuple[dict[int, Any], ...]:
    return module._forward_pre_hooks, module._forward_hooks


@contextmanager
def as_a_capture_sees_it() -> Iterator[None]:
    """Run code so that a mode sees the operations which a capture of it would hold.

    Compiled functions run eagerly, since their kernels pass no mode. Code that asks is told of a
    capture: SyncBatchNorm and transformers' masks then leave out their reads on the host.
    """
    really = torch.cuda.is_current_stream_capturing

    def is_capturing() -> bool:
        is_ours = sys._getframe(1).f_globals.get("__package__") == __package__
        return really() if is_ours else True

    with ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.callback(setattr, torch.cuda, "is_current_stream_capturing", really)
        torch.cuda.is_current_stream_capturing = is_capturing
        yield


def is_compiled_call(frame: Any) -> bool:
    """Whether this frame is the wrapper that torch.compile puts around a function."""
    return frame.f_code.co_name == "compile_wrapper"
