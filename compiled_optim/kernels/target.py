"""The kind of machine that a kernel is built for, and the key under which it is stored."""

import functools
import hashlib
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

import torch

from compiled_optim.devices import kind_of

# The files that hold the compile options, and all else of ours that shapes a built kernel.
_KERNEL_SOURCES = (
    "_torch/cpp.py",
    "_torch/inductor.py",
    "_torch/inductor_wrapper.py",
    "_torch/triton.py",
    "kernels/build.py",
    "kernels/cpp_compiler.py",
    "kernels/drivers.py",
    "kernels/launch.py",
    "kernels/loops.py",
    "kernels/store.py",
)


class Target(NamedTuple):
    kind: str
    # The CPU's vector instructions, or the GPU's compute capability.
    architecture: str

    def __str__(self) -> str:
        return f"sm_{self.architecture}" if self.kind == "cuda" else self.architecture


@functools.cache
def target_of(device: torch.device) -> Target:
    if device.type == "cuda":
        return Target("cuda", "{}{}".format(*torch.cuda.get_device_capability(device)))
    return Target("cpu", torch.backends.cpu.get_cpu_capability())


def compiler_name() -> str:
    return os.environ.get("CXX") or ("clang++" if sys.platform == "darwin" else "g++")


def build_problem(target: Target) -> str | None:
    """Why nothing can be built for `target` here, with what to install."""
    if os.name != "posix":
        return "there are no kernels for Windows"
    if target.kind == "cuda":
        return None if _triton_file() else "Triton is missing: run `pip install triton`"
    if shutil.which(compiler_name()):
        return None
    return (
        "no C++ compiler was found: install g++ (`apt install g++`, `dnf install gcc-c++`) "
        "or clang (`xcode-select --install`), or name one in the variable CXX"
    )


def compiler_problem(device: torch.device) -> str | None:
    return kind_of(device).why_eager or build_problem(target_of(device))


def key_of(target: Target, *description: object) -> str:
    return hashlib.sha256(repr((_environment(target), description)).encode()).hexdigest()[:32]


@functools.cache
def _environment(target: Target) -> str:
    package = Path(__file__).parents[1]
    files = [package / name for name in _KERNEL_SOURCES]
    versions = [torch.__version__, torch.version.git_version, sysconfig.get_config_var("SOABI")]
    if target.kind == "cuda" and (triton := _triton_file()):
        files.append(triton)  # it states Triton's version, and importing it takes long
        versions.append(_ptxas_version(triton.parent))
    contents = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    ours = sys.modules[package.name].__version__
    return repr((target, contents, ours, versions, platform.machine(), platform.libc_ver()))


def _ptxas_version(triton: Path) -> bytes:
    """That of the first assembler in Inductor's order. An old driver refuses a new one's code."""
    own = (f"{Path(torch.__file__).parent}/bin/ptxas", f"{triton}/backends/nvidia/bin/ptxas")
    ptxas = next(filter(None, map(shutil.which, (os.getenv("TRITON_PTXAS_PATH", ""), *own))), None)
    return subprocess.run([ptxas, "--version"], capture_output=True).stdout if ptxas else b""


def _triton_file() -> Path | None:
    spec = importlib.util.find_spec("triton")
    return Path(spec.origin) if spec and spec.origin else None
