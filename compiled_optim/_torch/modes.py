"""What torch keeps private of looking at operations as they run."""

import functools
import gc
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .private import _find, intercepts_operations

DispatchMode: Any = _find("torch.utils._python_dispatch:TorchDispatchMode", object)
# (targets, sources, non_blocking)
copy_each = _find("torch:_foreach_copy_", lambda *lists: list(map(Tensor.copy_, *lists[:2])))
without_function_modes = _find("torch:_C.DisableTorchFunction")
without_autocast = _find("torch:_C._DisableAutocast")
# It keeps a storage's number from being used again, but not its memory.
WeakStorage: Any = _find("torch.multiprocessing.reductions:StorageWeakRef")
# Its `check()` says whether grad mode, autocast, TF32 and the like are as when it was made.
GlobalSettings: Any = _find("torch:_C._dynamo.guards.GlobalStateGuard")
_registered_containers = _find("torch.utils._pytree:SUPPORTED_NODES", {})
memory_of_dense = _find("torch:_C._storage_id")
negated_view = _find("torch:_neg_view")
REQUIRES_GRAD = vars(torch._C.TensorBase)["requires_grad"]
count_tensor_users = _find("torch:Tensor._use_count")
count_storage_users = _find("torch:_C._storage_Use_Count")
# Two dicts, each of which is None until it is needed.
hooks_of = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")

# While they train, these write their running statistics, which their schemas do not say.
_BATCH_NORMS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}
_GATHERING_NORMS = {"batch_norm_gather_stats", "batch_norm_gather_stats_with_counts"}


class Facts(NamedTuple):
    """What an operator's schema and tags say."""

    # Such as "add_", without the namespace or the overload.
    name: str
    # The position and the name of each argument that it changes in place.
    written: tuple[tuple[int, str], ...]
    # Whether it only makes a view, or changes a tensor's shape.
    is_view: bool
    is_random: bool
    is_collective: bool
    is_marker: bool


@functools.cache
def facts_of(op: Any) -> Facts:
    formals = enumerate(op._schema.arguments)
    written = [(at, x.name) for at, x in formals if x.alias_info and x.alias_info.is_write]
    name = op.overloadpacket.__name__
    changes_shape = torch.Tag.inplace_view in op.tags
    is_view = changes_shape or name == "_unsafe_view" or (op.is_view and name != "lift_fresh")
    return Facts(
        name,
        () if changes_shape else tuple(written),
        is_view,
        is_random=torch.Tag.nondeterministic_seeded in op.tags,
        is_collective=op.namespace in ("c10d", "_c10d_functional"),
        is_marker=op.namespace in ("profiler", "prim") or name in ("record_stream", "is_pinned"),
    )


def tensors_in(*values: Any) -> list[Tensor]:
    """The tensors among an operation's arguments or results."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(*value)
    return found


def written_by(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    """The arguments that an operation changes in place."""
    facts = facts_of(op)
    if facts.name in _GATHERING_NORMS or (facts.name in _BATCH_NORMS and args[5]):
        return tensors_in(args[3], args[4])
    if op.namespace == "c10d":  # their schemas say nothing, and their first argument is the output
        return tensors_in(args[0])
    written = [args[at] if at < len(args) else kwargs.get(name) for at, name in facts.written]
    return tensors_in(written)


def memory_of(tensor: Tensor) -> int:
    """A number that a tensor shares with its views."""
    if tensor.layout is torch.strided:
        return memory_of_dense(tensor)  # type: ignore[no-any-return]
    return -int(tensor._cdata)  # unlike a storage's, this one can be used again


def storage_of(tensor: Tensor) -> torch.UntypedStorage:
    return torch._C.TensorBase.untyped_storage(tensor)


def identity_of(generator: torch.Generator) -> int:
    """Each operation gets a new Python object for one and the same generator."""
    return int(generator._cdata)  # type: ignore[attr-defined]


def is_registered_container(kind: type) -> bool:
    return kind in _registered_containers


def wait_for_collective(op: Any, result: Any) -> None:
    if op.namespace == "_c10d_functional":
        for tensor in tensors_in(result):
            torch.ops._c10d_functional.wait_tensor(tensor)
    elif op.namespace == "c10d" and result is not None:
        torch.distributed.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()


@contextmanager
def as_a_capture_sees_it(compiled_too: bool = False) -> Iterator[None]:
    """Run code so that a mode sees the operations which a capture of it would hold.

    Compiled functions run eagerly, since their kernels pass no mode. Code that asks is told of a
    capture: SyncBatchNorm and transformers' masks then leave out their reads on the host. Backward
    passes stay on this thread.
    """
    really = torch.cuda.is_current_stream_capturing

    def is_capturing() -> bool:
        is_ours = sys._getframe(1).f_globals.get("__package__") == __package__
        return really() if is_ours else True

    with ExitStack() as stack:
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        if not compiled_too:
            stack.enter_context(without_collector())
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.callback(setattr, torch.cuda, "is_current_stream_capturing", really)
            torch.cuda.is_current_stream_capturing = is_capturing
        yield


@contextmanager
def without_collector() -> Iterator[None]:
    """Pause the garbage collector. Destroying an older graph would end a running capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def is_compiled_call(frame: Any) -> bool:
    """Whether this frame is the wrapper that torch.compile puts around a function."""
    return bool(frame.f_code.co_name == "compile_wrapper")


class PlainMode(DispatchMode):
    """Changes nothing, and lets torch.compile work.

    Under any mode, the backward passes of `cumprod`, `prod` and `median` read nothing on the host.
    """

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return op(*args, **(kwargs or {}))


class EagerMode(DispatchMode):
    """For blocks in which nothing is compiled. It saves shielding each operation from Dynamo."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def has_memory(tensor: Tensor) -> bool:
    """What torch.func wraps around a tensor has none."""
    return tensor.layout is not torch.strided or bool(torch._C._has_storage(tensor))


def is_addressable(tensor: Tensor) -> bool:
    """Whether it is described by one storage, an offset and strides."""
    is_special = tensor.is_nested or tensor.is_meta or tensor._is_zerotensor()
    return tensor.layout is torch.strided and not (is_special or intercepts_operations(tensor))


def operator_named(name: str) -> Any:
    """Such as "aten.mm.default"."""
    return attrgetter(name)(torch.ops)


def with_honest_schema(op: Any, args: Any, kwargs: Any) -> Any:
    """Call an operator, or in its place one whose schema says what it writes."""
    name, aten = facts_of(op).name, torch.ops.aten
    if name not in _BATCH_NORMS:
        return op(*args, **kwargs)
    if args[3] is None:
        results = aten._native_batch_norm_legit.no_stats(*args[:3], *args[5:])
    else:
        results = aten._native_batch_norm_legit(*args)
    if name == "cudnn_batch_norm":  # it also returns a workspace
        return (*results, args[0].new_empty(0, dtype=torch.uint8))
    return tuple(results)
