"""One record for each kind of device, with all in which they differ. Tuning goes here."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch


@dataclass(eq=False)
class DeviceKind:
    # Why steps run eagerly there, or None if there are kernels.
    why_eager: str | None
    # From this many elements, a tensor gains nothing from lying beside others.
    large: int
    # The elements that go through all of an eager stage's operations together.
    piece: int
    # The most elements in a batch of matrices, unless one tensor alone has more.
    matrix_batch: int
    # Whether work is queued on torch.cuda's streams, which a graph may be capturing.
    has_streams: bool
    has_float64: bool
    # Whether it multiplies bf16 matrices itself, instead of imitating that.
    has_bf16: Callable[[torch.device], bool]


CPU = DeviceKind(
    why_eager=None,
    large=2**18,
    piece=2**18,
    matrix_batch=2**22,
    has_streams=False,
    has_float64=True,
    has_bf16=lambda _: bool(torch.cpu.get_capabilities().get("avx512_bf16")),
)
CUDA = DeviceKind(
    why_eager=None,
    large=2**19,
    piece=2**23,
    matrix_batch=2**26,
    has_streams=True,
    has_float64=True,
    has_bf16=lambda device: torch.cuda.get_device_capability(device) >= (8, 0),
)
# torch calls an AMD GPU "cuda", and gives it the same streams.
ROCM = replace(CUDA, why_eager="there are no kernels for ROCm")
# Only what every accelerator has is counted on.
OTHER = replace(
    CUDA,
    why_eager="there are kernels only for the CPU and for CUDA",
    has_float64=False,
    has_bf16=lambda _: False,
)
KINDS = {"cpu": CPU, "cuda": ROCM if torch.version.hip else CUDA}


def kind_of(device: torch.device) -> DeviceKind:
    return KINDS.get(device.type, OTHER)


class Arithmetic(NamedTuple):
    """What a rule's program depends on of its device."""

    device_type: str
    # The dtype of the numbers that are one for a tensor, a group or the optimizer.
    widest: torch.dtype
    has_bf16: bool


def widest_dtype(device: torch.device) -> torch.dtype:
    return torch.float64 if kind_of(device).has_float64 else torch.float32


def arithmetic_of(device: torch.device) -> Arithmetic:
    return Arithmetic(device.type, widest_dtype(device), kind_of(device).has_bf16(device))
