"""Inductor's instruction set and C++ flags, without its probes. Only the worker imports this."""

import shlex
from typing import Any

import torch
from torch._inductor import cpp_builder, cpu_vec_isa
from torch._inductor.codegen.cpp import CppKernel, CppVecOverrides
from torch._inductor.virtualized import V

PREFIX_HEADER = "torch/csrc/inductor/cpp_prefix.h"


def choose_instructions(capability: str, compiler: str) -> list[str]:
    """Make Inductor write code for torch's CPU `capability`, and return the flags to build it.

    Inductor would compile and run a test program for each instruction set. It would also build for
    this very CPU, and the kernel could not move to another one of the same vector width.
    """
    # On a CPU with 512-bit vectors, 256-bit ones are slower even at memory speed.
    known: dict[str, Any] = {
        "AVX512": (cpu_vec_isa.VecAVX512, "-march=skylake-avx512", "-mprefer-vector-width=512"),
        "AVX2": (cpu_vec_isa.VecAVX2, "-march=haswell"),
    }
    _vectorise_bit_casts()
    # A tile bounds the terms of a sum, so none needs Inductor's cascade.
    CppKernel.need_use_acc_helper = lambda *_, **__: False  # type: ignore[method-assign]
    kind, *march = known.get(capability, [None])
    if kind is not None:
        kind.__bool__ = lambda self: True  # type: ignore[method-assign,assignment]
    if kind is not None or capability in ("DEFAULT", "NO AVX"):
        cpu_vec_isa.valid_vec_isa_list = lambda: [kind()] if kind else []  # type: ignore[assignment]
    # A library for any CPU must leave the choice for later kernels as it is.
    isa = cpu_vec_isa.invalid_vec_isa if capability == "any CPU" else cpu_vec_isa.pick_vec_isa()
    options = cpp_builder.CppTorchDeviceOptions(vec_isa=isa, device_type="cpu")
    flags = [f"-{flag}" for flag in options.get_cflags() if not flag.startswith(("g", "shared"))]
    flags = shlex.split(" ".join([*flags, *options.get_passthrough_args()]))
    return [
        compiler,
        *(flag for flag in flags if flag != "-march=native"),
        *march,
        "-w",
        *(f"-D{name.strip()}" for name in options.get_definitions()),
        *(f"-I{folder}" for folder in options.get_include_dirs()),
    ]


def _vectorise_bit_casts() -> None:
    """Inductor casts one lane at a time, through memory."""
    by_lanes = CppVecOverrides.to_dtype_bitcast

    def to_dtype_bitcast(value: Any, dtype: torch.dtype, src_dtype: torch.dtype) -> Any:
        if not (getattr(value, "is_vec", False) and dtype.itemsize == src_dtype.itemsize == 4):
            return by_lanes(value, dtype, src_dtype)
        # In torch 2.11, c10::bit_cast refuses vectors.
        vector = V.kernel._get_vec_type(dtype)
        return f"[&]{{ {vector} to; std::memcpy(&to, &{value}, sizeof to); return to; }}()"

    CppVecOverrides.to_dtype_bitcast = staticmethod(to_dtype_bitcast)  # type: ignore[method-assign,assignment]
