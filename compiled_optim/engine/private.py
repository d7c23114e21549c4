"""Every use of torch's private APIs, so that a new torch release has one file to check."""

import ctypes
import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils import _pytree

Function = TypeVar("Function", bound=Callable[..., Any])
Hooks = list[Callable[..., Any]]

copy_each = torch._foreach_copy_
tree_flatten = _pytree.tree_flatten
tree_unflatten = _pytree.tree_unflatten

# GradScaler hands its scale to an optimizer that has this attribute, instead of reading it.
AMP_SCALING_FLAG = "_step_supports_amp_scaling"


def untraced(function: Function) -> Function:
    """Keep a user's torch.compile out of `function`, without importing Dynamo now."""
    return cast(Function, torch._disable_dynamo(function))


def dynamo_compile_count() -> int:
    """The number of graphs that Dynamo has compiled in this process."""
    from torch._dynamo.utils import counters

    return counters["stats"]["unique_graphs"]


def compiler_problem(device: torch.device) -> str | None:
    """Why Inductor cannot build kernels for `device`, with what to install."""
    from torch._inductor import cpp_builder, exc
    from torch.utils._triton import has_triton

    if device.type != "cpu":
        return None if has_triton() else "Triton is missing or too old: run `pip install triton`"
    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler:
        return (
            "no C++ compiler was found: install g++ (`apt install g++`, `dnf install gcc-c++`) "
            "or clang (`xcode-select --install`), or name one in the variable CXX"
        )
    return None


def compile_unguarded(
    function: Callable[..., None],
    examples: Sequence[Tensor],
    dynamic_dims: Sequence[Iterable[int]],
    *,
    threaded: bool,
) -> tuple[Callable[[list[Any]], Any], list[Tensor | int]]:
    """Compile with torch.compile, and return Inductor's callable with the arguments it took.

    The callable takes them as one list, which it empties. Calling it directly skips AOTAutograd's
    wrappers and Dynamo's guards, which cost more than a small kernel and would recompile for sizes
    0 and 1, storage offsets, autocast and the thread count. The caller vouches for dtypes,
    contiguity and alignment in their place.
    """
    from torch import _dynamo
    from torch._functorch import config as aot_config
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    options: dict[str, Any] = {
        # Choices made by timing would let two runs, or two ranks, sum in different orders.
        "deterministic": True,
        "split_reductions": False,
        "triton.autotune_pointwise": False,
        "triton.cudagraphs": False,
        "max_autotune": False,
        "max_autotune_pointwise": False,
        "coordinate_descent_tuning": False,
        "cpp_wrapper": False,
        "size_asserts": False,
        "alignment_asserts": False,
        "assert_indirect_indexing": False,
        "cpp.dynamic_threads": threaded,
        "cpp.threads": -1 if threaded else 1,
        "cpp.enable_loop_tail_vec": threaded,
        # One kernel at a time gains nothing from a pool of workers, which is slow to start.
        "compile_threads": 1,
    }
    if threaded:
        # Inductor would keep a long expression's parts in whole tensors between separate loops.
        limits = ("reads", "opcount", "acc_reads")
        options.update({f"realize_{limit}_threshold": 1000 for limit in limits})
    results: list[tuple[Any, list[Tensor | int]]] = []

    def backend(graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        taken = [item if isinstance(item, Tensor) else item.node.hint for item in inputs]

        def generate(aten: torch.fx.GraphModule, aten_inputs: Any, **keywords: Any) -> Any:
            if aten.graph.output_node().all_input_nodes or len(aten_inputs) != len(inputs):
                raise RuntimeError("AOTAutograd has moved a part of the kernel into its wrappers")
            results.append((compile_fx_inner(aten, aten_inputs, **keywords), taken))
            return results[-1][0]

        # A hit in this cache would skip `generate`. Inductor's own cache still serves.
        with aot_config.patch(enable_autograd_cache=False):
            return compile_fx(graph, inputs, generate, options)

    for example, dims in zip(examples, dynamic_dims, strict=True):
        _dynamo.mark_dynamic(example, list(dims))
    torch.compile(function, backend=backend, fullgraph=True, dynamic=False)(*examples)
    if not results:
        raise RuntimeError("torch.compile is switched off, as by TORCHDYNAMO_DISABLE or a stance")
    compiled, taken = results.pop()
    return compiled.current_callable, taken


def load_native(source: str) -> ctypes.CDLL:
    """Build C++ against torch's headers, with Inductor's compiler, flags and cache."""
    from torch._inductor.codecache import CppCodeCache

    class WithTorchHeaders(CppCodeCache):
        cpp_compile_command_flags = {"include_pytorch": True}  # noqa: RUF012

    built = WithTorchHeaders.load(source, extra_flags=("-Wl,--no-as-needed", "-lc10"))
    # PyDLL keeps the GIL, so that no other thread drops a gradient that is being read.
    return ctypes.PyDLL(built._name)


def native_handle(tensor: Tensor) -> int:
    """The address of the tensor's `c10::TensorImpl`."""
    return tensor._cdata


def is_sole_user(tensor: Tensor) -> bool:
    """Whether no other tensor uses this one's storage."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) <= 2  # the tensor, and `storage`


def intercepts_operations(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def local_shard(tensor: Tensor) -> Tensor:
    """A DTensor's own part, or a plain tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def wrap_shard(local: Tensor, like: Any) -> Tensor:
    """A DTensor over this very memory; `from_local` would copy an offloaded shard to the GPU."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    meta = TensorMeta(like.shape, like.stride(), local.dtype)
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
