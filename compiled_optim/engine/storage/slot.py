"""One parameter as the engine lays it out."""

import math
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from compiled_optim._torch import private
from compiled_optim.compiler.form import Form
from compiled_optim.compiler.operands import GRAD, WEIGHT, Ref
from compiled_optim.compiler.program import Program
from compiled_optim.compiler.states import spanned_dims
from compiled_optim.devices import kind_of

from . import memory
from .memory import Layout
from .sharding import is_distributed

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Slot:
    """`param_index` counts through all of the optimizer's parameters, and finds it in `params`."""

    def __init__(self, params: Any, param_index: int, group: int, name: str, program: Program):
        self._params = params
        self.param_index = param_index
        self.group = group
        self.name = name
        self.program = program
        local = private.local_shard(self.param)
        weight = memory.as_real(local)
        self.device, self.numel = weight.device, weight.numel()
        self.folded = program.form.fold(weight.shape)
        is_readable = _reads_in_order(weight, program.form)
        self.layout = (
            Layout(tuple(weight.shape), weight.stride())
            if is_readable
            else Layout.contiguous(weight.shape)
        )
        # Whether the rule needs a copy of the weight, as it cannot read that where it lies.
        self.is_staged = not (is_readable and self.can_read(local, WEIGHT))
        self.is_dense = memory.is_dense(weight)
        # The memory of its state, and of the scratch that it needs for columns and matrices.
        self.buffers: dict[Ref, Tensor] = {}
        # Whether a gradient just like the weight needs no conversion.
        self.is_ordinary = (
            program.target == WEIGHT
            and not (self.is_staged or program.reads_listing or local.is_complex())
            and local is self.param
            and program.dtypes[GRAD] == local.dtype
        )
        self._dtype, self._device_index = local.dtype, local.get_device()

    @property
    def param(self) -> Tensor:
        return self._params[self.param_index]

    def is_usual(self, weight: Tensor, grad: Tensor) -> bool:
        """A quick yes for most of the pairs that a kernel can read where they lie."""
        return (
            self.is_ordinary
            and type(grad) is Tensor
            and grad.dtype is self._dtype
            and grad.shape == self.layout.shape
            and grad.get_device() == self._device_index
            and grad.stride() == self.layout.strides
            and not (grad.is_neg() or weight.is_neg() or weight.is_inference())
            and (at := weight.data_ptr()) > 0
            and (grad_at := grad.data_ptr()) > 0
            and not (at | grad_at) % self._dtype.itemsize
        )

    def layout_of(self, ref: Ref) -> Layout:
        """Dense, and in the order of the weight's memory."""
        if ref.unit in ("element", "tensor"):
            return self.layout if ref.unit == "element" else Layout((), ())
        if (spec := self.program.states[ref.name]).shape is not None:
            return Layout.contiguous(spec.shape)
        shape = spec.shape_for(self.layout.shape)
        if ref.unit == "block":
            return Layout.contiguous(shape)
        order = self.layout.strides[-len(shape) :]
        dims = list(zip(shape, order, strict=True))
        strides = (math.prod(max(n, 1) for n, inner in dims if inner < outer) for outer in order)
        return Layout(shape, tuple(strides))

    def can_read(self, tensor: Tensor, ref: Ref) -> bool:
        """Whether a kernel may take the tensor's memory as `ref`."""
        if tensor.layout != torch.strided or not private.is_plain(tensor):
            return False
        real = memory.as_real(tensor)
        return (
            real.dtype == self.program.dtypes[ref]
            and real.device == self.device
            and self.layout_of(ref).describes(real)
            and real.data_ptr() % real.itemsize == 0
        )

    def staged(self, tensor: Tensor, ref: Ref) -> Tensor:
        """A copy that a kernel can read."""
        if lack := why_valueless(tensor):
            raise RuntimeError(f"{self.name} cannot be updated: its {ref.role} {lack}")
        copy = torch.empty_strided(*self.layout, dtype=self.program.dtypes[ref], device=self.device)
        if not private.is_plain(copy.copy_(memory.as_real(tensor))):
            raise TypeError(f"{self.name} cannot be updated from a {type(tensor).__name__}")
        return copy

    def check_writable(self, tensor: Tensor, ref: Ref) -> None:
        """Refuse what torch would, but before the state has been written."""
        if tensor.is_inference() and not torch.is_inference_mode_enabled():
            cause = "was made in inference mode, and can be written only there"
        elif any(n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True)):
            cause = "is expanded, so its elements share memory: clone it"
        else:
            return
        raise RuntimeError(f"{self.name} cannot be updated: its {ref.role} {cause}")

    def why_unmovable(self) -> str | None:
        if is_distributed(self.param):
            return "it is a DTensor shard"
        return "it is copied" if self.is_staged else memory.why_unmovable(self.param)

    def size(self, unit: str) -> int:
        shape = self.param.shape
        return math.prod(shape[dim] for dim in spanned_dims(unit, len(shape)))


def _reads_in_order(tensor: Tensor, form: Form) -> bool:
    """Whether the tensor's memory, read in order, is the rows that the rule sees."""
    if tensor.is_contiguous():
        return True
    if form.block or not memory.is_dense(tensor):
        return form.block == "channel_block"
    if form.flat or form.stacked:
        return form.flat
    if "row" in form.units and tensor.stride(-1) != 1:
        return False
    is_first_outermost = tensor.shape[0] == 1 or tensor.stride(0) == tensor[0].numel()
    return is_first_outermost or form.units == {"row"}


def is_trainable(param: Tensor) -> bool:
    return param.requires_grad and not is_lazy(param)


def can_be_trained(param: Tensor) -> bool:
    """Whether it could ever get a gradient that we take, unlike a quantised weight."""
    return param.dtype.to_real() in _DTYPES and not is_lazy(param) and not _storage_error(param, "")


def why_valueless(tensor: Tensor) -> str | None:
    if private.is_fake(tensor):
        return "is a fake or meta tensor, which has no values"
    return "has been freed" if private.is_freed(tensor) else None


def is_large(tensor: Tensor) -> bool:
    return tensor.numel() >= kind_of(tensor.device).large


def parameter_name(group: dict[str, Any], group_index: int, index: int) -> str:
    names = group.get("param_names", ())
    if index < len(names):
        return f"parameter {names[index]!r}"
    return f"parameter {index} of group {group_index}"


def check_dtype(param: Tensor, name: str, allow_complex: bool) -> None:
    if not param.requires_grad and param.grad is None:
        return
    if param.is_complex() and not allow_complex:
        raise TypeError(f"{name} is complex ({param.dtype}), which this optimizer does not support")
    if param.dtype.to_real() not in _DTYPES:
        raise TypeError(f"{name} has dtype {param.dtype}, which cannot be trained: freeze it")


def check_overlap(slots: Iterable[Slot]) -> None:
    """Two updates of the same memory would run at once, or from the same old values."""
    locals_ = ((slot, private.local_shard(slot.param)) for slot in slots if slot.is_dense)
    extents = sorted(
        (local.get_device(), local.data_ptr(), local.nbytes, slot.name)
        for slot, local in locals_
        if slot.numel
    )
    for (device, start, size, name), (next_device, next_start, _, other) in pairwise(extents):
        if device == next_device and next_start < start + size:
            raise ValueError(
                f"{name} overlaps {other} in memory; tie weights by sharing one Parameter"
            )


def check_storage(param: Tensor, name: str) -> None:
    if error := _storage_error(param, name):
        raise error


def _storage_error(param: Tensor, name: str) -> Exception | None:
    if param.layout != torch.strided:
        return TypeError(f"{name} has layout {param.layout}; only dense parameters are supported")
    if param.is_meta:
        return ValueError(f"{name} is on meta, where it has no values: load or initialise it")
    if private.intercepts_operations(private.local_shard(param)):
        return TypeError(
            f"{name} is a {type(param).__name__}, a tensor subclass with no plain memory"
        )
    return None
