"""The private APIs of tensors, optimizers and autograd.

A later torch may lack any of them. Those that an eager step needs have a public stand-in, and
whatever is `missing` keeps steps from running kernels.
"""

import ctypes
import functools
import pkgutil
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from types import FrameType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

_Callable = TypeVar("_Callable", bound=Callable[..., Any])
Hooks = list[Callable[..., Any]]

missing: list[str] = []


def _find(name: str, stand_in: Any = None) -> Any:
    """The object of this name, as "module:attribute". If torch lacks it, note that in `missing`."""

    def lacking(*_: Any, **__: Any) -> None:
        raise RuntimeError(f"torch {torch.__version__} has no {name}")

    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError):
        missing.append(name.replace(":", "."))
        return lacking if stand_in is None else stand_in


copy_each = _find("torch:_foreach_copy_", lambda *lists: list(map(Tensor.copy_, *lists)))
divide_each = _find("torch:_foreach_div_", lambda tensors, by: [t.div_(by) for t in tensors])
_scale_each = _find("torch:_foreach_mul", lambda tensors, by: [t * by for t in tensors])
tree_flatten = _find("torch.utils._pytree:tree_flatten")
tree_unflatten = _find("torch.utils._pytree:tree_unflatten")
without_modes = _find("torch.utils._python_dispatch:_disable_current_modes", nullcontext)

# GradScaler hands its scale to an optimizer that has this attribute, instead of reading it.
AMP_SCALING_FLAG = "_step_supports_amp_scaling"

# These stand-ins say that a step may be observed, which only costs time.
_global_pre_hooks = _find("torch.optim.optimizer:_global_optimizer_pre_hooks", [None])
_global_post_hooks = _find("torch.optim.optimizer:_global_optimizer_post_hooks", [None])
_frame_callback = _find("torch:_C._dynamo.eval_frame.get_eval_frame_callback", lambda: True)
_is_profiling = _find("torch:_C._autograd._profiler_enabled", lambda: True)

_disable_dynamo = _find("torch:_disable_dynamo", torch.compiler.disable)
_count_modes = _find("torch:_C._len_torch_dispatch_stack", lambda: 0)
_get_mode = _find("torch:_C._get_dispatch_mode", lambda key: None)
_MODE_KEYS = _find("torch:_C._TorchDispatchModeKey.__members__", {})
_TRACING_MODES = [key for name, key in _MODE_KEYS.items() if name in ("FAKE", "PROXY")]
_FakeTensor = _find("torch._subclasses:FakeTensor", ())
_is_zero_tensor = _find("torch:Tensor._is_zerotensor", lambda tensor: False)
_count_users = _find("torch:_C._storage_Use_Count", lambda storage: 3)
_timing_hooks: Hooks = []
_HOOK_CALLERS = {
    Optimizer.profile_hook_step(len).__code__.co_qualname,
    "hooked_step.<locals>.wrapper",
}
_inside_untraced: dict[Callable[..., Any], Callable[..., Any]] = {}


def untraced(function: _Callable) -> _Callable:
    """Keep a user's torch.compile out of `function`, without importing Dynamo now."""
    wrapped = _disable_dynamo(function)
    _inside_untraced[wrapped] = function
    return cast(_Callable, wrapped)


def hooked_step(
    step: Callable[..., Any], is_ours: Callable[[Optimizer], bool] | None = None
) -> Callable[..., Any]:
    """Like `Optimizer.profile_hook_step`, but skips it while no hook or profiler is active.

    The profiler's label and Dynamo's switch cost as much as a small model's whole update.
    """
    full = Optimizer.profile_hook_step(step)
    direct = _inside_untraced.get(step, step)

    @functools.wraps(step)
    def wrapper(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        is_observed = (
            torch.compiler.is_dynamo_compiling()
            or _frame_callback() is not None
            or _is_profiling()
            or self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or len(_global_pre_hooks) + len(_global_post_hooks) > len(_timing_hooks)
            or (is_ours is not None and not is_ours(self))
        )
        if is_observed or not _timing_hooks:
            return (full if is_observed else direct)(self, *args, **kwargs)
        before, after = _timing_hooks[-2:]
        args, kwargs = before(self, (self, *args), kwargs) or ((self, *args), kwargs)
        result = direct(*args, **kwargs)
        after(self, args, kwargs)
        return result

    return wrapper


@contextmanager
def timing_hooks(before: Callable[..., Any], after: Callable[..., Any]) -> Iterator[None]:
    """Global step hooks that leave a step as quick as it is without any."""
    with register_optimizer_step_pre_hook(before), register_optimizer_step_post_hook(after):
        _timing_hooks.extend((before, after))
        try:
            yield
        finally:
            del _timing_hooks[-2:]


def calls_step_hooks(frame: FrameType) -> bool:
    return frame.f_code.co_qualname in _HOOK_CALLERS


def autograd_operations() -> int:
    """How many operations autograd has recorded in this thread."""
    return int(torch._C._autograd._get_sequence_nr())


def dynamo_compile_count() -> int:
    """The number of graphs that Dynamo has compiled in this process."""
    from torch._dynamo.utils import counters

    return counters["stats"]["unique_graphs"]


@contextmanager
def undisturbed() -> Iterator[None]:
    """Run our own scratch work outside the user's modes: autocast, FLOP counters and the like."""
    with (
        without_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        yield


def tracing_mode() -> object | None:
    """The mode, if any, under which operations are faked or recorded instead of just being run."""
    if not _count_modes():
        return None
    return next(filter(None, map(_get_mode, _TRACING_MODES)), None)


def are_operations_watched() -> bool:
    """Whether a dispatch mode or the profiler sees each operation."""
    return bool(_count_modes() or _is_profiling())


def end_openmp_threads() -> None:
    """End OpenMP's idle threads, for which a forked child would wait with GNU's runtime.

    The next parallel loop starts new ones.
    """
    if pause := getattr(ctypes.CDLL(torch._C.__file__), "omp_pause_resource_all", None):
        pause(1)  # omp_pause_soft, which keeps the number of threads


def raw_stream(device: torch.device) -> int:
    return torch._C._cuda_getCurrentRawStream(device.index)


def clone_each(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    return cast(Sequence[Tensor], _scale_each(tensors, 1))


def version_of(tensor: Tensor) -> int:
    """A count of the writes in place."""
    return tensor._version


def shared_store() -> Any:
    """The key-value store of the default process group, if that has several ranks."""
    dist = torch.distributed
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        return dist.distributed_c10d._get_default_store()
    return None


def is_plain(tensor: Tensor) -> bool:
    """Whether the tensor's memory simply holds its values."""
    return not (
        intercepts_operations(tensor)
        or tensor.is_conj()
        or tensor.is_neg()
        # Autograd's ZeroTensor, or one that has been freed.
        or (not tensor.data_ptr() and tensor.numel())
    )


def is_freed(tensor: Tensor) -> bool:
    """Whether its storage has been resized to nothing, as some offloading does."""
    if tensor.layout != torch.strided or intercepts_operations(tensor) or _is_zero_tensor(tensor):
        return False
    return tensor.numel() > 0 and not tensor.untyped_storage().nbytes()


def is_fake(tensor: Tensor) -> bool:
    """Whether it has a shape but no values."""
    return tensor.is_meta or isinstance(tensor, _FakeTensor)


def native_handle(tensor: Tensor) -> int:
    """The address of the tensor's `c10::TensorImpl`."""
    return tensor._cdata


def is_sole_user(tensor: Tensor) -> bool:
    """Whether no other tensor uses this one's storage."""
    storage = tensor.untyped_storage()
    return bool(_count_users(storage._cdata) <= 2)  # the tensor, and `storage`


def intercepts_operations(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def local_shard(tensor: Tensor) -> Tensor:
    """A DTensor's own part, or a plain tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def wrap_shard(local: Tensor, like: Any, shape: Sequence[int]) -> Tensor:
    """A DTensor over this very memory; `from_local` would copy an offloaded shard to the GPU."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    whole = like if like.shape == shape else torch.empty(shape, device="meta")
    meta = TensorMeta(whole.shape, whole.stride(), local.dtype)
    return DTensor(local, DTensorSpec(like.device_mesh, like.placements, meta), requires_grad=False)


def sparse_entries(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values of a COO tensor, without the host read of coalescing it."""
    return tensor._indices(), tensor._values()


def save_hooks(optimizer: Optimizer) -> tuple[Hooks, Hooks]:
    """The hooks to run before and after making a state dict."""
    return (
        list(optimizer._optimizer_state_dict_pre_hooks.values()),
        list(optimizer._optimizer_state_dict_post_hooks.values()),
    )


def load_hooks(optimizer: Optimizer) -> tuple[Hooks, Hooks]:
    """The hooks to run before and after loading a state dict."""
    return (
        list(optimizer._optimizer_load_state_dict_pre_hooks.values()),
        list(optimizer._optimizer_load_state_dict_post_hooks.values()),
    )


def note_step_for_schedulers(optimizer: Any) -> None:
    """Stop a scheduler from warning that `step()` has not been called, on a wrapper or within."""
    while optimizer is not None:
        optimizer._opt_called = True
        optimizer = getattr(optimizer, "optim", None)


def has_foreign_step_patch(optimizer: Optimizer) -> bool:
    """Whether something other than a scheduler has replaced `step` on the instance."""
    patch = vars(optimizer).get("step")
    return patch is not None and not hasattr(patch, "_wrapped_by_lr_sched")


def change_class(optimizer: Optimizer, cls: type[Optimizer]) -> None:
    """Make `optimizer` a `cls`. A scheduler's patch of `step` would still call the old class."""
    optimizer.__class__ = cls
    optimizer._patch_step_function()
    if "step" not in vars(optimizer):
        return
    reference = weakref.ref(optimizer)

    @functools.wraps(cls.step)
    def step(*args: Any, **kwargs: Any) -> Any:
        target = cast(Optimizer, reference())
        note_step_for_schedulers(target)
        return cls.step(target, *args, **kwargs)

    vars(step)["_wrapped_by_lr_sched"] = True
    vars(optimizer)["step"] = step


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the outermost running backward pass ends; drop it if that fails."""
    queue = torch.autograd.Variable._execution_engine.queue_callback

    def when_done() -> None:
        # Reentrant checkpointing runs a backward pass of its own inside a node of the outer one.
        outer_node = torch._C._current_autograd_node()
        if outer_node is None:
            callback()
            return

        def requeue(*_: Any) -> None:
            handle.remove()
            after_backward(callback)

        handle = outer_node.register_hook(requeue)

    queue(when_done)
