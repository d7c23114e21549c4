"""Builds one entry of the store. This runs in the worker's threads, and nowhere else."""

import functools
import math
import os
import subprocess
import tempfile
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from .drivers import cpp_driver, triton_driver
from .loops import edited
from .source import Source
from .store import Entry, Store, make_private
from .target import Target, cpp_compiler, key_of

# Dynamo and Inductor work on one function at a time. The C++ compiler runs beside them.
_tracing = threading.Lock()
# Inductor chooses the order of loops and their vectors by the first sizes that it sees.
_TYPICAL_SIZES = (5, 17, 768)
_TORCH_LIBRARIES = Path(torch.__file__).parent / "lib"


def build(what: Source | str, target: Target) -> Entry:
    """Build a kernel, or a library from C++ source."""
    if isinstance(what, str):
        with _tracing:
            command = _cpp_command(target)
        return Entry({}, {"library": _link([*command, "-O2"], what, "-lc10")})
    return _build_triton(what, target) if target.kind == "cuda" else _build_cpp(what, target)


def _generate(source: Source, device: torch.device) -> Any:
    from .._torch import inductor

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
        from .._torch import triton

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
        command, header = _cpp_command(target), _precompiled_header(target)
        generated = _generate(source, torch.device("cpu"))
    codes, edits = zip(*(edited(*item) for item in generated.kernels.items()), strict=True)
    text = "\n".join([*codes, cpp_driver(source, generated)])
    library = _link([*command, *header.result()], text, "-ltorch_cpu")
    return Entry({"source": text, "edits": [n for own in edits for n in own]}, {"library": library})


@functools.cache
def _cpp_command(target: Target) -> list[str]:
    from .._torch import cpp

    return cpp.choose_instructions(target.architecture, cpp_compiler())


@functools.cache
def _precompiled_header(target: Target) -> Future[list[str]]:
    """The flags that use it. Parsing the header is most of a build, so that starts first."""
    return ThreadPoolExecutor(1).submit(_precompile, target)


def _precompile(target: Target) -> list[str]:
    from .._torch.cpp import PREFIX_HEADER

    # At 150 MB it is too large for a home folder, and only a build needs it.
    folder, command = Path(os.environ["HEADER_DIR"]), _cpp_command(target)
    key = key_of(target, command, _run([command[0], "--version"]))
    header, built = folder / f"{key}.h", folder / f"{key}.h.gch"
    try:
        make_private(folder)
        with Store(folder).building(key):
            if not built.exists():
                header.write_text(f"#include <{PREFIX_HEADER}>\n")
                _run([*command, "-x", "c++-header", str(header), "-o", f"{built}.part"])
                os.replace(f"{built}.part", built)
    except (OSError, RuntimeError):  # each kernel then parses the header itself
        return []
    return ["-include", str(header)]


def _link(command: list[str], text: str, library: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "kernel.cpp"), Path(folder, "kernel.so")
        source.write_text(text, encoding="utf-8")
        # macOS must be told that Python's and OpenMP's symbols come from the process.
        late = ["-undefined", "dynamic_lookup"] * (os.uname().sysname == "Darwin")
        linking = ["-shared", "-s", *late, f"-L{_TORCH_LIBRARIES}", library]
        _run([*command, str(source), "-o", str(output), *linking])
        return output.read_bytes()


def _run(command: list[str]) -> str:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        errors = [line for line in result.stderr.splitlines() if "error" in line]
        raise RuntimeError(f"{command[0]} failed: {' '.join(errors) or result.stderr}")
    return result.stdout
