"""Runs the C++ compiler with Inductor's flags. Only the worker imports this."""

import functools
import os
import subprocess
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch

from .store import Store, make_private
from .target import Target, compiler_name, key_of

_TORCH_LIBRARIES = Path(torch.__file__).parent / "lib"


@functools.cache
def compile_command(target: Target) -> list[str]:
    from compiled_optim._torch import cpp

    return cpp.choose_instructions(target.architecture, compiler_name())


@functools.cache
def precompiled_header(target: Target) -> Future[list[str]]:
    """The flags that use it. Parsing the header is most of a build, so that starts first."""
    return ThreadPoolExecutor(1).submit(_precompile, target)


def _precompile(target: Target) -> list[str]:
    from compiled_optim._torch.cpp import PREFIX_HEADER

    # At 150 MB it is too large for a home folder, and only a build needs it.
    folder, command = Path(os.environ["HEADER_DIR"]), compile_command(target)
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


def link(command: list[str], text: str, library: str) -> bytes:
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
