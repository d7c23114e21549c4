"""Converts a state entry between whole values and 8-bit codes, a few slices at a time."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from compiled_optim.compiler import blocks, codes
from compiled_optim.compiler.codes import Coding
from compiled_optim.compiler.program import Program
from compiled_optim.compiler.states import BLOCKS, StateSpec, shape_per

from . import memory
from .sharding import distribute_like, local_part

# The elements that are at full precision at any one time.
_PART = 2**16
# Gives the values of some of a rank's slices.
Reader = Callable[[slice], Tensor]


def coding_in(entry: Mapping[str, Any], name: str) -> Coding | None:
    """The key of its scales tells the power, and their shape the blocks."""
    for power in codes.POWERS:
        coded, scales = map(entry.get, codes.keys(name, power))
        if coded is not None and scales is not None:
            shape = getattr(coded, "shape", None) or (0, 0)
            fits = (b for b in BLOCKS if shape_per(b, shape) == getattr(scales, "shape", None))
            return Coding(next(fits, BLOCKS[0]), power)
    return None


def specs_as_found(entry: Mapping[str, Any], program: Program) -> dict[str, StateSpec]:
    """The program's state in the form in which the entry has it, which `conform` would change."""
    specs = dict(program.states)
    for name, found in _in_other_form(entry, program):
        own = codes.keys(name, program.coded[name].power) if name in program.coded else [name]
        spec, *_ = [specs.pop(key) for key in own]
        if found is None:
            specs[name] = replace(spec, dtype=torch.float32)
        else:
            key, scale_key = codes.keys(name, found.power)
            specs[key] = replace(spec, dtype=torch.int8)
            specs[scale_key] = replace(specs[key], per=found.block)
    return specs


def conform(entry: dict[str, Any], program: Program, param: Tensor) -> None:
    """Give a checked entry the form that the program keeps. No tensor of it is written."""
    for name, found in [*_in_other_form(entry, program)]:
        read: Reader
        if found is None:
            old = [name]
            read = local_part(entry[name].to_dense(), param).detach().__getitem__
        else:
            old = [*codes.keys(name, found.power)]
            coded, scales = (local_part(entry[key], param) for key in old)
            read = decoder(coded, scales, found)
        new = kept_as(program, name, read, param)
        entry.update(new)
        for key in old - new.keys():
            del entry[key]


def kept_as(program: Program, name: str, read: Reader, param: Tensor) -> dict[str, Tensor]:
    """The entries under which the program keeps these values of the state `name`."""
    weight = local_part(param, param).detach()
    if (coding := program.coded.get(name)) is None:
        whole = memory.zeros_like(weight, program.states[name].dtype)
        for part in parts_of(whole):
            whole[part] = read(part)
        return {name: distribute_like(whole, param, param.shape)}
    coded = memory.zeros_like(weight, torch.int8)
    scales = coded.new_empty(shape_per(coding.block, coded.shape))
    encode_into(coded, scales, coding, read)
    key, scale_key = codes.keys(name, coding.power)
    shape = shape_per(coding.block, param.shape)
    return {
        key: distribute_like(coded, param, param.shape),
        scale_key: distribute_like(scales, param, shape),
    }


def encode_into(coded: Tensor, scales: Tensor, coding: Coding, read: Reader) -> None:
    for part in parts_of(coded):
        values = _in_order(read(part).to(coded.device, torch.float32), coding)
        flat = _by_blocks(values, coding)
        scale = codes.scale_for(blocks.largest(codes.magnitude(flat)))
        code = codes.encode(flat, blocks.spread(codes.inverse(scale), flat), 0.5, coding)
        _in_order(coded[part], coding).copy_(code.view(values.shape))
        scales[part] = scale.view(scales[part].shape)


def decoder(coded: Tensor, scales: Tensor, coding: Coding) -> Reader:
    def read(part: slice) -> Tensor:
        result = torch.empty(coded[part].shape, dtype=torch.float32, device=coded.device)
        flat = _by_blocks(_in_order(coded[part], coding), coding)
        factors = blocks.spread(codes.factor(_by_blocks(scales[part], coding), coding.power), flat)
        ordered = _in_order(result, coding)
        ordered.copy_(codes.decode(flat, factors, coding.power).view(ordered.shape))
        return result

    return read


def parts_of(tensor: Tensor) -> Iterator[Any]:
    """Indices that cut it into a few slices at a time."""
    if tensor.ndim == 0:
        return iter([...])
    rows = max(_PART // max(tensor.shape[1:].numel(), 1), 1)
    return (slice(start, start + rows) for start in range(0, len(tensor), rows))


def _in_other_form(
    entry: Mapping[str, Any], program: Program
) -> Iterator[tuple[str, Coding | None]]:
    """The state that the entry has in another form than the program's, with that form."""
    for name in (*program.states, *program.coded):
        wanted = program.coded.get(name)
        if wanted and entry.get(name) is not None:
            yield name, None
        elif (found := coding_in(entry, name)) and not _is_same(found, wanted, entry, name):
            yield name, found


def _is_same(found: Coding, wanted: Coding | None, entry: Mapping[str, Any], name: str) -> bool:
    shape = getattr(entry[codes.keys(name, found.power)[0]], "shape", None) or (0, 0)
    if wanted is None or found.power != wanted.power:
        return False
    return shape_per(found.block, shape) == shape_per(wanted.block, shape)


def _in_order(values: Tensor, coding: Coding) -> Tensor:
    return values.movedim(1, -1) if coding.block == "channel_block" else values


def _by_blocks(values: Tensor, coding: Coding) -> Tensor:
    return values if coding.block == "row_block" else values.flatten(1)
