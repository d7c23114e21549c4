"""Gets a cubin out of Inductor and Triton with no GPU in sight. Only the worker imports this."""

import ast
import importlib.util
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch
import triton
from torch._dynamo import device_interface
from torch._inductor.codegen.simd import SIMDScheduling
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.runtime import triton_helpers
from torch.utils import _triton
from triton.backends.compiler import GPUTarget

if TYPE_CHECKING:
    from .inductor import Generated


def pretend_device(capability: int) -> None:
    """Only the architecture is the real GPU's, so one kernel serves every card that has it."""
    major, minor = divmod(capability, 10)
    card = SimpleNamespace(
        **dict(name="GPU", gcnArchName="GPU", major=major, minor=minor, warp_size=32),
        **dict(multi_processor_count=132, regs_per_multiprocessor=2**16, L2_cache_size=2**25),
        **dict(max_threads_per_multi_processor=2048, max_threads_per_block=1024),
        total_memory=2**36,
    )
    cuda: Any = device_interface.CudaInterface
    torch.cuda.get_device_properties = lambda device=None: card  # type: ignore
    torch.cuda.get_device_capability = lambda device=None: (major, minor)
    cuda.get_device_properties = staticmethod(torch.cuda.get_device_properties)
    # Kernels only load and store bf16, which Triton does by its bits on an older card.
    cuda.is_bf16_supported = staticmethod(lambda **_: True)
    device_interface.caching_worker_device_properties["cuda"] = [card]
    device_interface.caching_worker_current_devices["cuda"] = 0
    with mock.patch.object(cuda, "is_available", lambda: True):
        _triton.has_triton.cache_clear()
        if not _triton.has_triton():
            raise RuntimeError(f"Triton does not support sm_{capability}")
    if torch.version.cuda is None:
        # These methods take a device guard first, and a CPU build of torch has none for CUDA.
        aten: Any = torch.ops.aten
        torch.Tensor.copy_ = lambda self, other, *_: aten.copy_(self, other)  # type: ignore
        torch.Tensor.__invert__ = lambda self: aten.bitwise_not(self)  # type: ignore
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: target))
    triton_helpers.set_driver_to_gpu = lambda: None  # type: ignore[assignment]
    # A tile is small. Its pitches are passed with 64 bits, and so widen whatever they multiply.
    SIMDScheduling.can_use_32bit_indexing = staticmethod(lambda *_: True)  # type: ignore
    # We build each kernel from its own text, which torch 2.16 would merge into the wrapper's.
    PythonWrapperCodegen.defines_triton_kernels_as_code = lambda _: False  # type: ignore


def tile_by_rows(enabled: bool) -> None:
    """Give the last dimension an axis of its own in every elementwise kernel.

    A thread then reads what belongs to a row once, and divides nothing.
    """

    def choose(cls: Any, schedule: Any, numel: Any, reduced: Any = 1, *rest: Any) -> Any:
        nodes = [node for node in schedule if hasattr(node, "get_ranges")]
        ranges = max((node.get_ranges()[0] for node in nodes), key=len)
        if enabled and reduced == 1 and len(ranges) > 1:
            return cls.create_tiling([numel / ranges[-1], ranges[-1]], [reduced]), None
        return cls.create_tiling([numel], [reduced]), None

    SIMDScheduling.get_tiling_and_scores = classmethod(choose)  # type: ignore


def for_one_block(generated: "Generated") -> tuple[str, list[str]]:
    """Inductor's kernels as functions, and the lines by which one thread block does all their work.

    The lines use `XBLOCK` and its like, the elements that it takes at a time along each axis.
    """
    statements: list[ast.stmt] = []
    signatures = {}
    for name, text in generated.kernels.items():
        module = ast.parse(text)
        statements += [s for s in module.body if isinstance(s, (ast.Import, ast.ImportFrom))]
        (function,) = (s for s in module.body if isinstance(s, ast.FunctionDef) and s.name == name)
        # The caller says where a block starts, in place of the grid.
        offsets = [s for s in function.body if "tl.program_id" in ast.unparse(s)]
        axes = [ast.unparse(s).partition("offset = ")[0] for s in offsets]
        if not axes or not {*axes} <= {"x", "y"}:
            raise RuntimeError("Inductor has written a Triton kernel of an unknown form")
        signatures[name] = axes, [argument.arg for argument in function.args.args]
        function.body = [s for s in function.body if s not in offsets]
        function.args.args[:0] = [ast.arg(f"{axis}offset") for axis in axes]
        function.decorator_list = function.decorator_list[-1:]
        statements.append(function)

    lines: list[str] = []
    for name, arguments in generated.calls:
        axes, parameters = signatures[name]
        lines += ["tl.debug_barrier()"] * bool(lines)
        values, starts, indent = dict(zip(parameters, arguments, strict=False)), [], ""
        for axis in axes:
            starts.append("0" if (length := values[f"{axis}numel"]) == "1" else axis)
            if length != "1":
                lines.append(f"{indent}for {axis} in range(0, {length}, {axis.upper()}BLOCK):")
                indent += "    "
        blocks = parameters[len(arguments) :]
        lines.append(f"{indent}{name}({', '.join([*starts, *arguments, *blocks])})")
    return "\n".join(map(ast.unparse, statements)), lines


def load_function(name: str, source: str) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "kernel.py")  # Triton reads a function's source from its file
        file.write_text(source, encoding="utf-8")
        spec: Any = importlib.util.spec_from_file_location(name, file)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    return getattr(module, name)


def build(
    name: str, source: str, warps: int, registers: int, capability: int
) -> tuple[dict[str, Any], bytes]:
    """How to launch the kernel, all of whose parameters have 64 bits, and its cubin."""
    function = load_function(name, source)
    options = dict(num_warps=warps, maxnreg=registers, num_stages=1, sanitize_overflow=False)
    built = triton.compile(
        triton.compiler.ASTSource(function, dict.fromkeys(function.arg_names, "i64")),
        target=GPUTarget("cuda", capability, 32),
        options=options | {"enable_fp_fusion": True},  # Triton 3.10 turns it off by default
    )
    meta = dict(name=name, source=source, threads=32 * warps, shared=built.metadata.shared)
    return meta, built.asm["cubin"]
