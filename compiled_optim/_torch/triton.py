"""Gets a cubin out of Inductor and Triton with no GPU in sight. Only the worker imports this."""

import importlib.util
import tempfile
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from torch._dynamo import device_interface
from torch._inductor.codegen.simd import SIMDScheduling
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.runtime import triton_helpers, triton_heuristics
from torch.utils import _triton
from triton.backends.compiler import GPUTarget

WARPS = 4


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
    cuda.is_bf16_supported = staticmethod(lambda **_: major >= 8)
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
    # We build each kernel from its own text, which torch 2.16 would merge into the wrapper's.
    PythonWrapperCodegen.defines_triton_kernels_as_code = lambda _: False  # type: ignore


def tile_by_rows(enabled: bool) -> None:
    """Give the last dimension an axis of its own in every elementwise kernel.

    A thread then looks its tile up once, instead of once an element, and divides nothing.
    """

    def choose(cls: Any, schedule: Any, numel: Any, reduced: Any = 1, *rest: Any) -> Any:
        nodes = [node for node in schedule if hasattr(node, "get_ranges")]
        ranges = max((node.get_ranges()[0] for node in nodes), key=len)
        if enabled and reduced == 1 and len(ranges) > 1:
            return cls.create_tiling([numel / ranges[-1], ranges[-1]], [reduced]), None
        return cls.create_tiling([numel], [reduced]), None

    SIMDScheduling.get_tiling_and_scores = classmethod(choose)  # type: ignore


def load_function(name: str, source: str) -> tuple[Any, dict[str, Any]]:
    """A kernel's Triton function, and what Inductor would tell its autotuner."""
    kinds = ("pointwise", "reduction", "persistent_reduction")
    keep: Any = dict.fromkeys(kinds, lambda **meta: lambda function: (function, meta))
    with tempfile.TemporaryDirectory() as folder, mock.patch.multiple(triton_heuristics, **keep):
        file = Path(folder, "kernel.py")  # Triton reads a function's source from its file
        file.write_text(source, encoding="utf-8")
        spec: Any = importlib.util.spec_from_file_location(name, file)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    return getattr(module, name)


def build(name: str, source: str, blocks: Mapping[str, int]) -> tuple[dict[str, Any], bytes]:
    """How to launch the kernel, and its cubin. `blocks` gives the length of each axis's block."""
    function, meta = load_function(name, source)
    signature, fixed = meta["triton_meta"]["signature"], meta["triton_meta"]["constants"]
    sizes = {axis: size for axis, size in blocks.items() if axis in signature}
    built = triton.compile(
        triton.compiler.ASTSource(
            function, signature, {**fixed, **sizes}, meta["triton_meta"]["configs"][0]
        ),
        target=triton.runtime.driver.active.get_current_target(),
        options={"num_warps": WARPS, "num_stages": 1, "sanitize_overflow": False},
    )
    grid = triton_heuristics.GridExpr.from_meta(meta["inductor_meta"], sizes)
    arguments = [argument for argument in signature if argument not in sizes]
    passed = [argument for argument in arguments if signature[argument] != "constexpr"]
    lines = [
        f"def arrange({', '.join(arguments)}):",
        *grid.prefix,
        f"return ({grid.x_grid}, {grid.y_grid}, {grid.z_grid}), ({', '.join(passed)},)",
    ]
    launch = {
        "arrange": "\n    ".join(lines),
        "threads": 32 * WARPS,
        "shared": built.metadata.shared,
        "blocks": sizes,
        "ptx": built.asm["ptx"],
    }
    return launch, built.asm["cubin"]
