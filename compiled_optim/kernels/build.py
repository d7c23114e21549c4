"""Builds one entry of the store. This runs in the worker's threads, and nowhere else."""

import math
import threading
from typing import Any

import torch

from .cpp_compiler import compile_command, link, precompiled_header
from .drivers import cpp_driver, triton_driver
from .loops import edited
from .source import Source
from .store import Entry
from .target import Target

# Dynamo and Inductor work on one function at a time. The C++ compiler runs beside them.
_tracing = threading.Lock()
# Inductor chooses the order of loops and their vectors by the first sizes that it sees.
_TYPICAL_SIZES = (5, 17, 768)


def build(what: Source | str, target: Target) -> Entry:
    """Build a kernel, or a library from C++ source."""
    if isinstance(what, str):
        with _tracing:
            command = compile_command(target)
        return Entry({}, {"library": link([*command, "-O2"], what, "-lc10")})
    return _build_triton(what, target) if target.kind == "cuda" else _build_cpp(what, target)


def _generate(source: Source, device: torch.device) -> Any:
    from compiled_optim._torch import inductor

    tiling, sizes = source.loops.tiling, {}
    typical = [min(size, tiling.width) for size in _TYPICAL_SIZES[-len(source.loops.axes) :]]
    for place, name in enumerate(source.sizes):
        hint = math.prod(typical[int(axis)] for axis in name if axis.isdigit())
        most = tiling.width if name == f"size{len(typical) - 1}" else tiling.size
        # They all differ, which tells them apart.
        sizes[name] = (hint, most) if name.startswith("size") else (2 * hint + 70 + place, 2**48)
    return inductor.generate(
        source.function(inductor.load, inductor.store, inductor.hold, device.type == "cuda"),
        [(f"at{pointer.operand}", pointer.dtype) for pointer in source.pointers],
        sizes,
        device,
        vectorise=source.is_vectorised,
    )


def _build_triton(source: Source, target: Target) -> Entry:
    with _tracing:
        from compiled_optim._torch import triton

        tiling = source.loops.tiling
        triton.pretend_device(int(target.architecture))
        triton.tile_by_rows("YBLOCK" in dict(tiling.blocks))
        generated = _generate(source, torch.device("cuda", 0))
        functions, calls = triton.for_one_block(generated)
        types = {f"at{pointer.operand}": pointer.dtype for pointer in source.pointers}
        types.update((name, dtype) for name, (_, dtype) in generated.temporaries.items())
        name = f"{next(iter(generated.kernels))}_tiles"
        driver, scratch = triton_driver(source, name, calls, types)
        meta, cubin = triton.build(
            name, functions + driver, tiling.warps, tiling.registers, int(target.architecture)
        )
    return Entry({**meta, "scratch": scratch}, {"cubin": cubin})


def _build_cpp(source: Source, target: Target) -> Entry:
    with _tracing:
        command, header = compile_command(target), precompiled_header(target)
        generated = _generate(source, torch.device("cpu"))
    codes, edits = zip(*(edited(*item) for item in generated.kernels.items()), strict=True)
    text = "\n".join([*codes, cpp_driver(source, generated)])
    library = link([*command, *header.result()], text, "-ltorch_cpu")
    return Entry({"source": text, "edits": [n for own in edits for n in own]}, {"library": library})
