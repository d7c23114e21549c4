"""Builds one entry of the store. This runs in the worker's threads, and nowhere else."""

import functools
import os
import subprocess
import tempfile
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from .loops import library_source
from .source import Source, TileKind
from .store import Entry, Store, make_private
from .target import Target, cpp_compiler, key_of

# Dynamo and Inductor work on one function at a time. The C++ compiler runs beside them.
_tracing = threading.Lock()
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

    arguments = source.arguments
    places = {argument: index for index, argument in enumerate(arguments)}
    aliases = {
        places[read]: index
        for index, written in enumerate(arguments)
        if written.is_written and (read := written._replace(is_written=False)) in places
    }
    return inductor.generate(
        source.function(inductor.load, inductor.store),
        [argument.dtype for argument in arguments],
        source.sizes,
        aliases,
        device,
        # Vector code for a tensor stage is all gathers: no faster, and slow to build.
        vectorise=not source.kind.short and source.kind != TileKind(),
    )


def _build_triton(source: Source, target: Target) -> Entry:
    with _tracing:
        from .._torch import triton

        triton.pretend_device(int(target.architecture))
        triton.tile_by_rows(source.kind.aligned or source.kind.last is not None)
        call, order, kernels = _generate(source, torch.device("cuda", 0))
        built = {name: triton.build(name, text, source.blocks) for name, text in kernels.items()}
    launches = {name: {**launch, "source": kernels[name]} for name, (launch, _) in built.items()}
    cubins = {name: cubin for name, (_, cubin) in built.items()}
    return Entry({"call": call, "order": order, "kernels": launches}, cubins)


def _build_cpp(source: Source, target: Target) -> Entry:
    with _tracing:
        command, header = _cpp_command(target), _precompiled_header(target)
        call, order, kernels = _generate(source, torch.device("cpu"))
    library = _link([*command, *header.result()], library_source(kernels), "-ltorch_cpu")
    sources = {name: {"source": code} for name, code in kernels.items()}
    return Entry({"call": call, "order": order, "kernels": sources}, {"library": library})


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
