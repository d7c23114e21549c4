"""Gets Inductor's kernels for a whole graph, and the calls that its wrapper would make.

Only the worker imports this.
"""

import ast
import copy
import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch import config as aot_config
from torch._inductor import config as inductor_config
from torch._inductor.codegen.cpp import CppKernel
from torch._inductor.codegen.simd import SIMDScheduling
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.graph import GraphLowering
from torch._inductor.select_algorithm import extern_kernels
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from . import cpp, modes
from .inductor_wrapper import WrapperWritten, parse_wrapper

_OPTIONS: dict[str, Any] = {
    # Choices made by timing would let two runs, or two ranks, sum in different orders.
    "deterministic": True,
    "max_autotune": False,
    "triton.autotune_pointwise": False,
    "shape_padding": False,
    "comprehensive_padding": False,
    # Round to 16 bits wherever the plain call does.
    "emulate_precision_casts": True,
    "fallback_random": True,
    # The kernel store takes its place.
    "fx_graph_cache": False,
    "cpp_wrapper": False,
    "graph_partition": False,
    "size_asserts": False,
    "alignment_asserts": False,
    "compile_threads": 1,
    # These look for the patterns of a forward pass, and take many seconds to set up.
    "pattern_matcher": False,
    "use_pre_grad_passes": False,
    "use_joint_graph_passes": False,
    # Fewer elements than this are not worth waking another thread for.
    "cpp.min_chunk_size": 2**14,
}
# Each launch costs a GPU more than a small kernel's work, so independent ones go together.
_ON_A_GPU = {"combo_kernels": True, "benchmark_combo_kernel": False}
# What every GPU gives a block without being asked.
_MOST_SHARED_BYTES = 48 * 1024
# Inductor's own, before `cpp` and `triton` replace them with what suits a tile.
_ORIGINALS = [
    (CppKernel, "need_use_acc_helper", vars(CppKernel).get("need_use_acc_helper")),
    (SIMDScheduling, "can_use_32bit_indexing", vars(SIMDScheduling)["can_use_32bit_indexing"]),
]
# The text of a kernel or else an operator, with its arguments, its keywords and its results.
WrapperCall = tuple[Any, Any, Any, Any]
# A tensor's offset, shape, strides and dtype.
TensorLayout = tuple[int, Sequence[int], Sequence[int], torch.dtype]


class Compiler:
    def __init__(self, kind: str, architecture: str, threads: int) -> None:
        self.device = torch.device("cuda", 0) if kind == "cuda" else torch.device("cpu")
        self._options = _OPTIONS | {"cpp.threads": threads}
        if kind == "cuda":
            from . import triton

            triton.pretend_device(int(architecture))
            self._options |= _ON_A_GPU
        else:
            cpp.choose_instructions(architecture, "")
        for owner, name, original in _ORIGINALS:
            setattr(owner, name, original)

    def compile(
        self, function: Callable[..., Any], layouts: Sequence[TensorLayout]
    ) -> tuple[list[Tensor], list[WrapperCall], Sequence[Tensor]]:
        """Fake tensors of these layouts, the calls that compute on them, and the results."""
        mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
        inputs = [_fake(mode, self.device, *layout) for layout in layouts]
        written: list[str] = []

        def write_only(graph: Any) -> None:
            written.append(graph.codegen()[0].value)
            if any(f"{name} = None" in written[0] for name in graph.constants):
                raise RuntimeError("Inductor has made a constant tensor, which a graph cannot keep")
            raise WrapperWritten

        def lower(aten: torch.fx.GraphModule, examples: Any, **keywords: Any) -> Any:
            if len(examples) != len(inputs):
                raise RuntimeError("AOTAutograd has moved a part of the work into its wrappers")
            with mock.patch.object(GraphLowering, "compile_to_module", write_only):
                return compile_fx_inner(aten, examples, **keywords)

        with torch.no_grad(), inductor_config.patch(self._options):
            with mode:
                traced = make_fx(lambda *arguments: function(*arguments))(*inputs)
            try:
                with aot_config.patch(enable_autograd_cache=False):
                    compile_fx(traced, inputs, lower)
            except WrapperWritten:
                pass
            except Exception as error:
                if not isinstance(getattr(error, "inner_exception", None), WrapperWritten):
                    raise
        if not written:  # nothing that it computes is needed, or all of it is an input already
            calls: list[WrapperCall] = []
            with torch.no_grad(), mode, _CallRecorder(calls):
                return inputs, calls, function(*inputs)
        return inputs, *_run_wrapper(written[0], mode, inputs, self.device)


def _fake(
    mode: Any, device: torch.device, offset: int, shape: Any, strides: Any, dtype: Any
) -> Any:
    count = offset + 1 + sum(max(n - 1, 0) * step for n, step in zip(shape, strides, strict=True))
    memory = torch.empty(count, dtype=dtype, device="meta").untyped_storage()
    tensor = torch.empty(0, dtype=dtype, device="meta").set_(memory, offset, shape, strides)
    return FakeTensor(mode, tensor, device)


class _CallRecorder(modes.DispatchMode):
    def __init__(self, calls: list[WrapperCall]) -> None:
        super().__init__()
        self._calls = calls

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        facts = modes.facts_of(op)
        with enable_python_dispatcher() if facts.name != "empty_strided" else nullcontext():
            result = kwargs["out"] if "out" in kwargs else op(*args, **kwargs)
        if not (facts.is_view or facts.is_marker or facts.name == "empty_strided"):
            self._calls.append((op, args, kwargs, result))
        return result


def _run_wrapper(
    source: str, mode: Any, inputs: list[Tensor], device: torch.device
) -> tuple[list[WrapperCall], Sequence[Tensor]]:
    """Run the `call` of Inductor's module on fake tensors, and note what it does."""
    calls: list[WrapperCall] = []

    def note(text: str, *arguments: Any, stream: None = None) -> None:
        calls.append((text, arguments, {}, None))

    def allocate(shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    def view(tensor: Tensor, shape: Any, strides: Any, offset: int = 0) -> Tensor:
        return tensor.as_strided(shape, strides, tensor.storage_offset() + offset)

    namespace: dict[str, Any] = {
        "empty_strided_cpu": allocate,
        "empty_strided_cuda": allocate,
        "reinterpret_tensor": view,
        "copy_if_misaligned": lambda tensor: tensor,
        "copy_misaligned": lambda tensor: tensor,
        "get_raw_stream": _nothing,
        "assert_alignment": _nothing,
        "assert_size_stride": _nothing,
        "extern_kernels": extern_kernels,
        "torch": torch,
        "aten": torch.ops.aten,
        "device": torch.device,
        "inf": torch.inf,
        "nan": torch.nan,
    }
    kernels, call = parse_wrapper(source)
    for name, text in kernels.items():
        launch = functools.partial(note, text)
        namespace[name] = SimpleNamespace(run=launch) if device.type == "cuda" else launch
    exec(call, namespace)
    with torch.no_grad(), mode, _CallRecorder(calls):
        return calls, namespace["call"](list(inputs))


def _nothing(*_: Any) -> None:
    pass


class TritonKernel(NamedTuple):
    cubin: bytes
    # Its name, its threads and its bytes of shared memory.
    block: tuple[str, int, int]
    grid: tuple[int, ...]
    # The indices of the call's arguments that it takes.
    passed: list[int]


def build_triton(text: str, values: Sequence[int], capability: int) -> TritonKernel:
    """One call of a kernel, with the first of the configurations that Inductor would try.

    `values` has the call's integers, and for each tensor a number with its address's alignment.
    """
    from torch._inductor.runtime.triton_heuristics import GridExpr

    tuner = _load_triton(text)
    config = copy.deepcopy(tuner.configs[0])
    fixed = tuner.triton_meta["constants"]
    names = [name for name in tuner.fn.arg_names if name not in config.kwargs]
    extra = tuner.inductor_meta.get("extra_launcher_args", [])
    arguments = dict(zip([*names, *extra], values, strict=True))
    passed = [name for name in names if name not in fixed]
    aligned = tuple(name for name in passed if arguments[name] % 16 == 0)
    while True:
        built = _compile_triton(text, tuple(config.kwargs.items()), aligned, capability)
        blocks = [name for name, size in config.kwargs.items() if "BLOCK" in name and size > 1]
        if built.metadata.shared <= _MOST_SHARED_BYTES or not blocks:
            break
        config.kwargs[max(blocks, key=config.kwargs.get)] //= 2
    if getattr(built.metadata, "global_scratch_size", 0):
        raise RuntimeError("Inductor has written a kernel that needs scratch memory")
    block = built.metadata.name, 32 * built.metadata.num_warps, built.metadata.shared
    grid = GridExpr.from_meta(tuner.inductor_meta, config).eval_slow(arguments)
    return TritonKernel(built.asm["cubin"], block, tuple(grid), list(map(names.index, passed)))


@functools.cache
def _compile_triton(text: str, blocks: Any, aligned: tuple[str, ...], capability: int) -> Any:
    import triton
    from triton.backends.compiler import GPUTarget

    tuner = _load_triton(text)
    names = tuner.fn.arg_names
    types = tuner.triton_meta["signature"]
    config = tuner.configs[0]
    fixed = tuner.triton_meta["constants"] | dict(blocks)
    constants = {name: fixed[name] for name in names if name in fixed}
    signature = {name: "constexpr" if name in constants else types[name] for name in names}
    hints = {(names.index(name),): [["tt.divisibility", 16]] for name in aligned}
    # `debug` keeps the checks of indices.
    options = dict(num_warps=config.num_warps, num_stages=config.num_stages, debug=True)
    return triton.compile(
        triton.compiler.ASTSource(tuner.fn, signature, constants, hints),
        target=GPUTarget("cuda", capability, 32),
        options=options | dict(sanitize_overflow=False),
    )


@functools.cache
def _load_triton(text: str) -> Any:
    from . import triton

    functions = [node for node in ast.parse(text).body if isinstance(node, ast.FunctionDef)]
    return triton.load_function(functions[-1].name, text)
