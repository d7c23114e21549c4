"""Converts a state entry between whole values and 8-bit codes, a part of a tensor at a time."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..compiler import codes
from ..compiler.program import Program
from ..compiler.states import StateSpec, shape_per, spanned_dims
from .sharding import distribute_like, local_part

# The elements that are at full precision at any one time.
_PART = 2**16


def specs_as_found(entry: Mapping[str, Any], program: Program) -> dict[str, StateSpec]:
    """The program's state in the form in which the entry has it, which `conform` would change."""
    specs = dict(program.states)
    for name in _to_encode(entry, program):
        key, scale_key = codes.keys(name)
        specs[name] = specs.pop(key)
        del specs[scale_key]
    for name in _to_decode(entry, program):
        key, scale_key = codes.keys(name)
        shape, scale = getattr(entry[key], "shape", ()), getattr(entry.get(scale_key), "shape", ())
        block = "slice" if scale == shape_per("slice", shape) else "row"
        specs[key] = specs.pop(name)
        specs[scale_key] = replace(specs[key], per=block)
    return specs


def conform(entry: dict[str, Any], program: Program, param: Tensor) -> None:
    """Give a checked entry the form that the program keeps. No tensor of it is written."""
    for name in _to_encode(entry, program):
        block, whole = program.coded[name], local_part(entry[name].to_dense(), param).detach()
        coded = torch.empty_like(whole, dtype=torch.int8, device=param.device)
        scales = coded.new_empty(shape_per(block, whole.shape), dtype=torch.float32)
        for part, code, scale in ((whole[i], coded[i], scales[i]) for i in parts_of(whole)):
            values = part.to(code.device, torch.float32)
            scale.copy_(codes.magnitude(values).amax(tuple(spanned_dims(block, part.ndim)), True))
            code.copy_(codes.encode(values, scale, 0.5))
        key, scale_key = codes.keys(name)
        entry[key] = distribute_like(coded, param, param.shape)
        entry[scale_key] = distribute_like(scales, param, shape_per(block, param.shape))
        del entry[name]
    for name in _to_decode(entry, program):
        coded, scales = (local_part(entry[key], param) for key in codes.keys(name))
        whole = torch.empty_like(coded, dtype=program.states[name].dtype, device=param.device)
        for part, code, scale in ((whole[i], coded[i], scales[i]) for i in parts_of(whole)):
            part.copy_(codes.decode(code, scale))
        entry[name] = distribute_like(whole, param, param.shape)
        for key in codes.keys(name):
            del entry[key]


def _to_encode(entry: Mapping[str, Any], program: Program) -> list[str]:
    return [name for name in program.coded if entry.get(name) is not None]


def _to_decode(entry: Mapping[str, Any], program: Program) -> list[str]:
    return [name for name in program.states if entry.get(codes.keys(name)[0]) is not None]


def parts_of(tensor: Tensor) -> Iterator[Any]:
    """Indices that cut it into a few slices at a time."""
    if tensor.ndim == 0:
        return iter([...])
    rows = max(_PART // max(tensor.shape[1:].numel(), 1), 1)
    return (slice(start, start + rows) for start in range(0, len(tensor), rows))
