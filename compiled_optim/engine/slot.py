"""One parameter as the engine lays it out."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from . import geometry, memory, private
from .program import Program
from .sharding import is_distributed

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(eq=False)
class Slot:
    param: Tensor
    # The parameter's place among all of the optimizer's, and its group's place.
    ordinal: int
    group: int
    name: str
    program: Program
    # The local, real-valued weight. Holding it also tells a second optimizer not to move it.
    weight: Tensor = field(init=False)
    strides: tuple[int, ...] = field(init=False)
    # Whether it gets launches of its own, on its own memory and its gradient's.
    alone: bool = field(init=False)
    # Why it stays where it is, or None if it moves into a flat buffer.
    reason: str | None = field(init=False)
    # Where each piece of state lives.
    homes: dict[str, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        param, form = self.param, self.program.form
        unmovable = (
            "it is a DTensor shard" if is_distributed(param) else memory.why_unmovable(param)
        )
        self.weight = weight = memory.as_real(private.local_shard(param).detach())
        fits = form.fits(weight)
        self.strides = weight.stride() if fits else geometry.contiguous_strides(weight.shape)
        limits = geometry.LARGE_SHARD if is_distributed(param) else geometry.LARGE
        self.alone = fits and weight.numel() >= limits[weight.device.type] and is_aligned(weight)

        if self.alone:
            self.reason = "it is large, so it is its own buffer and its gradient is not copied"
        elif not fits:
            self.reason = "its strides do not suit the rule, so it is copied in and out"
        elif unmovable or self.program.target == "grad":
            self.reason = unmovable or "the wrapped optimizer updates it"
        elif self.padded_size * weight.itemsize % geometry.ALIGNMENT:
            self.reason = "stacking would misalign it, so it is copied in and out"
        else:
            self.reason = None

    @property
    def folded(self) -> tuple[int, int, int]:
        return self.program.form.fold(self.weight.shape)

    @property
    def padded_size(self) -> int:
        return math.prod(self.folded)

    def size(self, unit: str) -> int:
        shape = self.param.shape
        dims = {"tensor": shape, "slice": shape[1:], "row": shape[-1:], "column": shape[:1]}
        return math.prod(dims[unit])


def is_trainable(param: Tensor) -> bool:
    return param.requires_grad and not is_lazy(param)


def is_large(tensor: Tensor) -> bool:
    return tensor.numel() >= geometry.LARGE.get(tensor.device.type, 0)


def is_aligned(tensor: Tensor) -> bool:
    return tensor.is_cpu or tensor.data_ptr() % geometry.ALIGNMENT == 0


def parameter_name(group: dict[str, Any], group_index: int, index: int) -> str:
    names = group.get("param_names", ())
    if index < len(names):
        return f"parameter {names[index]!r}"
    return f"parameter {index} of group {group_index}"


def check_dtype(param: Tensor, name: str, allow_complex: bool) -> None:
    if param.is_complex() and not allow_complex:
        raise TypeError(f"{name} is complex ({param.dtype}), which this optimizer does not support")
    if param.dtype.to_real() not in _DTYPES:
        raise TypeError(
            f"{name} has dtype {param.dtype}, which cannot be trained; leave such weights out, "
            "as by [p for p in model.parameters() if p.requires_grad]"
        )


def check_overlap(slots: Iterable[Slot]) -> None:
    """Two updates of the same memory would run at once, or from the same old values."""
    extents = sorted(
        (str(slot.weight.device), slot.weight.data_ptr(), slot.weight.nbytes, slot.name)
        for slot in slots
        if slot.weight.numel() and geometry.is_dense(slot.weight)
    )
    for (device, start, size, name), (next_device, next_start, _, other) in pairwise(extents):
        if device == next_device and next_start < start + size:
            raise ValueError(
                f"{name} overlaps {other} in memory; tie weights by sharing one Parameter"
            )


def check_storage(param: Tensor, name: str) -> None:
    if param.layout != torch.strided:
        raise TypeError(f"{name} has layout {param.layout}; only dense parameters are supported")
    if param.device.type not in geometry.LARGE:
        raise ValueError(f"{name} is on {param.device}; only the CPU and CUDA are supported")
    if private.intercepts_operations(private.local_shard(param)):
        raise TypeError(
            f"{name} is a {type(param).__name__}, a tensor subclass with no plain memory"
        )
