"""Gets Inductor's kernels for a whole graph, and the calls that its wrapper would make.

Only the worker imports this.
"""

import ast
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
# Inductor's own, before `cpp` and `triton` replace them with what suits a tile.
_ORIGINALS = [
    (CppKernel, "need_use_acc_helper", vars(CppKernel).get("need_use_acc_helper")),
    (SIMDScheduling, "can_use_32bit_indexing", vars(SIMDScheduling)["can_use_32bit_indexing"]),
]
# The text of a kernel or else an operator, with its arguments, its keywords and its results.
Call = tuple[Any, Any, Any, Any]
Form = tuple[int, Sequence[int], Sequence[int], torch.dtype]


class _Finished(Exception):
    """Stops Inductor before it builds and loads what it has written."""


class Compiler:
    def __init__(self, kind: str, architecture: str, threads: int) -> None:
        self.device = torch.device("cuda", 0) if kind == "cuda" else torch.device("cpu")
        self._architecture, self._options = architecture, _OPTIONS | {"cpp.threads": threads}
        if kind == "cuda":
            from . import triton

            triton.pretend_device(int(architecture))
        else:
            cpp.choose_instructions(architecture, "")
        for owner, name, original in _ORIGINALS:
            setattr(owner, name, original)

    def compile(
        self, function: Callable[..., Any], forms: Sequence[Form]
    ) -> tuple[list[Tensor], list[Call], Sequence[Tensor]]:
        """Fake tensors of these forms, the calls that compute on them, and the results."""
        mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
        inputs = [_fake(mode, self.device, *form) for form in forms]
        written: list[str] = []

        def write_only(graph: Any) -> None:
            written.append(graph.codegen()[0].value)
            if any(f"{name} = None" in written[0] for name in graph.constants):
                raise RuntimeError("Inductor has made a constant tensor, which a graph cannot keep")
            raise _Finished

        def lower(aten: torch.fx.GraphModule, examples: Any, **keywords: Any) -> Any:
            if len(examples) != len(inputs):
                raise RuntimeError("AOTAutograd has moved a part of the work into its wrappers")
            with mock.patch.object(GraphLowering, "compile_to_module", write_only):
                return compile_fx_inner(aten, examples, **keywords)

        with torch.no_grad(), inductor_config.patch(self._options):
            with mode:
                traced = make_fx(lambda *given: function(*given))(*inputs)
            try:
                with aot_config.patch(enable_autograd_cache=False):
                    compile_fx(traced, inputs, lower)
            except _Finished:
                pass
            except Exception as error:
                if not isinstance(getattr(error, "inner_exception", None), _Finished):
                    raise
        if not written:  # nothing that it computes is needed, or all of it is an input already
            with torch.no_grad(), mode, _Noting(calls := list[Call]()):
                return inputs, calls, function(*inputs)
        return inputs, *_run_wrapper(written[0], mode, inputs, self.device)

    def triton_kernel(self, text: str, values: Sequence[int]) -> "TritonKernel":
        return TritonKernel(text, values, int(self._architecture))


def _fake(
    mode: Any, device: torch.device, offset: int, shape: Any, strides: Any, dtype: Any
) -> Any:
    count = offset + 1 + sum(max(n - 1, 0) * step for n, step in zip(shape, strides, strict=True))
    memory = torch.empty(count, dtype=dtype, device="meta").untyped_storage()
    tensor = torch.empty(0, dtype=dtype, device="meta").set_(memory, offset, shape, strides)
    return FakeTensor(mode, tensor, device)


class _Noting(modes.DispatchMode):
    def __init__(self, calls: list[Call]) -> None:
        super().__init__()
        self._calls = calls

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, facts = kwargs or {}, modes.facts_of(op)
        with enable_python_dispatcher() if facts.name != "empty_strided" else nullcontext():
            result = kwargs["out"] if "out" in kwargs else op(*args, **kwargs)
        if not (facts.is_view or facts.is_marker or facts.name == "empty_strided"):
            self._calls.append((op, args, kwargs, result))
        return result


def _run_wrapper(
    source: str, mode: Any, inputs: list[Tensor], device: torch.device
) -> tuple[list[Call], Sequence[Tensor]]:
    """Run the `call` of Inductor's module on fake tensors, and note what it does."""
    calls: list[Call] = []

    def note(text: str, *arguments: Any, stream: None = None) -> None:
        calls.append((text, arguments, {}, None))

    def allocate(shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    def view(tensor: Tensor, shape: Any, strides: Any, offset: int = 0) -> Tensor:
        return tensor.as_strided(shape, strides, tensor.storage_offset() + offset)

    namespace: dict[str, Any] = {
        **dict.fromkeys(("empty_strided_cpu", "empty_strided_cuda"), allocate),
        **dict.fromkeys(("copy_if_misaligned", "copy_misaligned"), lambda tensor: tensor),
        **dict.fromkeys(("get_raw_stream", "assert_alignment", "assert_size_stride"), _nothing),
        **dict(torch=torch, aten=torch.ops.aten, device=torch.device, inf=torch.inf, nan=torch.nan),
        **dict(extern_kernels=extern_kernels, reinterpret_tensor=view),
    }
    call = None
    for node in ast.parse(source).body:
        match node:
            case ast.FunctionDef(name="call"):
                call = node
            case ast.Assign(
                targets=[ast.Name(id=name)],
                value=ast.Call(
                    func=ast.Attribute(value=ast.Name(id="async_compile")),
                    args=[_, ast.Constant(value=str(text))],
                ),
            ):
                launch = functools.partial(note, text)
                namespace[name] = SimpleNamespace(run=launch) if device.type == "cuda" else launch
    assert call is not None
    flat = [s for node in call.body for s in (node.body if isinstance(node, ast.With) else [node])]
    call.body = [each for each in flat if not ast.unparse(each).startswith("torch.cuda.set_device")]
    exec(ast.unparse(call), namespace)
    with torch.no_grad(), mode, _Noting(calls):
        return calls, namespace["call"]([*inputs])


def _nothing(*_: Any) -> None:
    pass


class _Block(NamedTuple):
    name: str
    threads: int
    shared: int


class TritonKernel:
    """One call of a kernel, with the first of the configurations that Inductor would try.

    `values` has the call's integers, and for each tensor a number with its address's alignment.
    """

    def __init__(self, text: str, values: Sequence[int], capability: int) -> None:
        from torch._inductor.runtime.triton_heuristics import GridExpr

        self._tuner, self._capability = _load_triton(text), capability
        self._config, meta = self._tuner.configs[0], self._tuner.triton_meta
        self._constants = {**meta["constants"], **self._config.kwargs}
        names = [name for name in self._tuner.fn.arg_names if name not in self._config.kwargs]
        extra = self._tuner.inductor_meta.get("extra_launcher_args", [])
        self._values = dict(zip([*names, *extra], values, strict=True))
        # The indices of the arguments that the built kernel takes.
        self.passed = [at for at, name in enumerate(names) if name not in self._constants]
        grid = GridExpr.from_meta(self._tuner.inductor_meta, self._config)
        self.grid = tuple(grid.eval_slow(self._values))

    def build(self) -> tuple[_Block, bytes]:
        import triton
        from triton.backends.compiler import GPUTarget

        function, types = self._tuner.fn, self._tuner.triton_meta["signature"]
        names = function.arg_names
        constants = {name: value for name, value in self._constants.items() if name in names}
        signature = {name: "constexpr" if name in constants else types[name] for name in names}
        aligned = {
            (at,): [["tt.divisibility", 16]]
            for at, name in enumerate(names)
            if name not in constants and self._values[name] % 16 == 0
        }
        options = dict(num_warps=self._config.num_warps, num_stages=self._config.num_stages)
        built = triton.compile(
            triton.compiler.ASTSource(function, signature, constants, aligned),
            target=GPUTarget("cuda", self._capability, 32),
            options=options | dict(sanitize_overflow=False, debug=True),
        )
        if getattr(built.metadata, "global_scratch_size", 0):
            raise RuntimeError("Inductor has written a kernel that needs scratch memory")
        block = _Block(built.metadata.name, 32 * built.metadata.num_warps, built.metadata.shared)
        return block, built.asm["cubin"]


@functools.cache
def _load_triton(text: str) -> Any:
    from . import triton

    (name,) = (node.name for node in ast.parse(text).body[-1:] if isinstance(node, ast.FunctionDef))
    return triton.load_function(name, text)
